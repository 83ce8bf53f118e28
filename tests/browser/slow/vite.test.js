// The tarball of `npm pack` in a new Vite project, under a sub-path and without COOP or COEP headers.

import assert from "node:assert/strict";
import { cpSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { after, test } from "node:test";
import { launchChromium, scratchFolder } from "../support/chromium.js";
import { npm, projectWith } from "../support/npm.js";
import { scriptedModel } from "../support/scripted-model.js";
import { ROOT, Server } from "../support/server.js";

const BASE = "/some/path/";
const PROGRAM = `
  import { loadModel, type Progress, type WarpweftError } from "warpweft";

  const seen: unknown[] = [crossOriginIsolated];
  const stopper = new AbortController();
  const onProgress = () => stopper.abort();
  await loadModel("./model", { signal: stopper.signal, onProgress }).catch((error: Error) => seen.push(error.name));

  let progress: Progress | undefined;
  const model = await loadModel("./model", { quant: "q8", context: 64, onProgress: (latest) => (progress = latest) });
  seen.push(progress && progress.loadedBytes / progress.totalBytes);
  const stream = await model.chat.completions.create({ messages: [{ role: "user", content: "hi" }], stream: true });
  let reply = "";
  for await (const chunk of stream) reply += chunk.choices[0].delta.content ?? "";
  model.unload();
  seen.push(reply, await model.countTokens("hi").catch((error: WarpweftError) => error.code));
  document.body.append(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
`;

const packed = scratchFolder();
const tarball = npm(join(ROOT, "web/package"), "pack", "--silent", "--pack-destination", packed);
const project = projectWith("vite@8.4.6", join(packed, tarball));
writeFileSync(join(project, "index.html"), '<!doctype html><script type="module" src="/main.ts"></script>');
writeFileSync(join(project, "main.ts"), PROGRAM);
cpSync(scriptedModel(), join(project, "public/model"), { recursive: true });
const vite = await import(createRequire(join(project, "/")).resolve("vite"));
const config = { root: project, base: BASE, logLevel: "warn" };
const browser = await launchChromium();
after(() => browser.close());

/** @param {string} url */
async function assertWorksAt(url) {
  const page = await browser.newPage();
  const failure = page.waitForEvent("pageerror").then(String, String);
  await page.goto(url);
  const seen = await Promise.race([page.locator("output").innerText(), failure]);
  assert.equal(seen, JSON.stringify([false, "AbortError", 1, "Hello there.", "unloaded"]));
}

test("its types check a program", () => {
  const options = ["--noEmit", "--strict", "--target", "es2023", "--module", "nodenext", "--ignoreConfig"];
  assert.equal(npm(join(ROOT, "tests"), "exec", "--", "tsc", ...options, join(project, "main.ts")), "");
});

test("it works once built", async (t) => {
  await vite.build(config);
  const server = await Server.start({ [BASE]: join(project, "dist") });
  t.after(() => server.close());
  await assertWorksAt(server.url + BASE);
});

test("it works on the development server", async (t) => {
  const server = await (await vite.createServer({ ...config, server: { host: "127.0.0.1", port: 0 } })).listen();
  t.after(() => server.close());
  await assertWorksAt(server.resolvedUrls.local[0]);
});
