// The chat page as an installed app.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { appendFileSync, cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { scratchFolder } from "./support/chromium.js";
import { SCRIPTED, browser, models, openTab } from "./support/page-suite.js";
import { ROOT, Server } from "./support/server.js";

test("the page is small, installs, takes an update, and answers with the network off", async (t) => {
  const folder = scratchFolder();
  cpSync(join(ROOT, "web"), folder, { recursive: true });
  const site = await Server.start({ "/under/a/path/": folder });
  t.after(() => site.close());
  const chat = await openTab(t, `${site.url}/under/a/path/`);
  const { page } = chat;
  await page.evaluate(() => navigator.serviceWorker.ready);

  const sent = site.requests.filter(({ bytes }) => bytes > 0);
  const sizes = sent.map(({ path }) => gzipSync(readFileSync(join(folder, path.slice(14) || "index.html"))).length);
  const total = sizes.reduce((sum, size) => sum + size);
  t.diagnostic(`the first load has ${total} bytes with gzip`);
  assert.ok(total < 3.5e6);
  const session = await browser.newCDPSession(page);
  assert.deepEqual((await session.send("Page.getInstallabilityErrors")).installabilityErrors, []);

  await chat.load(SCRIPTED);
  await page.reload();
  await chat.loaded();
  await chat.draft.fill("unsent");
  appendFileSync(join(folder, "page/main.js"), 'document.title = "newer";\n');
  execFileSync("node", [join(ROOT, "scripts/lib/list-site-files.js"), folder]);
  await page.reload();
  await chat.button("Update").waitFor();
  assert.equal(await page.title(), "warpweft");
  await chat.button("Update").click();
  await page.waitForFunction(() => document.title === "newer");
  assert.equal(await chat.draft.inputValue(), "unsent");
  assert.equal((await page.evaluate(() => caches.keys())).length, 1);

  site.close();
  models.intercept = (_, response) => response.destroy();
  await session.send("Network.clearBrowserCache");
  await browser.setOffline(true);
  const offline = await openTab(t, `${page.url()}index.html?from=home`);
  await offline.loaded();
  assert.equal(await offline.ask("hi"), "Hello there.");
  const fetched = ["katex/katex.min.js", "pdf-module_bg.wasm"].map((file) => {
    return offline.page.evaluate(async (file) => (await fetch(`page/${file}`)).ok, file);
  });
  assert.deepEqual(await Promise.all(fetched), [true, true]);
});
