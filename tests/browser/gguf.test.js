// GGUF models in Chromium: from the hub, from a URL and from local files.

import assert from "node:assert/strict";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { ChatPage } from "./support/chat-page.js";
import { assertMatchesReference, referenceOf } from "./support/checkpoints.js";
import { launchChromium, scratchFolder, withPackage } from "./support/chromium.js";
import { ROOT, Server } from "./support/server.js";

/** @import { LoadOptions } from "../../web/package/src/types.js" */

const FILES = join(ROOT, "tests/gguf");
const PARTS = ["-00001-of-00002.gguf", "-00002-of-00002.gguf"];
const repository = scratchFolder();
for (const part of PARTS) copyFileSync(join(FILES, `llama.fused${part}`), join(repository, `m-BF16${part}`));
copyFileSync(join(FILES, "qwen3.gguf"), join(repository, "m-Q4_K_M.gguf"));
const hub = await Server.start({ "/owner/name/": repository, "/files/": FILES });
const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close(), hub.close()]));
const page = await browser.newPage();
await page.goto(site.url);

/**
 * @param {string} source
 * @param {LoadOptions} options
 */
function logitsOf(source, options) {
  const input = { source, ids: referenceOf("llama").ids, options };
  return withPackage(page, input, async ({ loadModel }, { source, ids, options }) => {
    const model = await loadModel(source, { context: 256, text: false, precision: "exact", ...options });
    return [...(await model.logits(ids).finally(model.unload))];
  });
}

test("a tag picks a split model, whose copy then loads with no request", async (t) => {
  const logits = await logitsOf("owner/name:bf16", { hub: hub.url });
  t.diagnostic(assertMatchesReference("llama", "exact", logits));
  assert.ok(!hub.requests.some(({ path }) => path.includes("Q4_K_M")));
  hub.takeBytes();
  assert.deepEqual(await logitsOf("owner/name:bf16", { hub: hub.url }), logits);
  assert.deepEqual(hub.requests, []);
});

test("a file of floats at a URL can be quantised", async () => {
  assertMatchesReference("llama", "fast", await logitsOf(`${hub.url}/files/llama.gguf`, { quant: "q8" }));
});

test("the page lists a repository's files and proposes one, and opens local parts", async () => {
  const chat = new ChatPage(page);
  await chat.changeSettings({ "Hub mirror": hub.url });
  await chat.lookUp("owner/name");
  await page.getByRole("button", { name: /^BF16/ }).waitFor();
  await page.getByRole("button", { name: /^Q4_K_M.*Proposed/ }).click();
  await page.locator("#plan-facts", { hasText: "Qwen3" }).waitFor();
  await page.locator("#plan-back").click();
  await page.locator("#gguf-input").setInputFiles(PARTS.map((part) => join(FILES, `llama.fused${part}`)));
  await page.locator("#plan-facts", { hasText: "Llama" }).waitFor();
});
