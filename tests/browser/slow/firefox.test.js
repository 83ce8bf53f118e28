// The package and the page in Firefox, on the system's Vulkan driver. FIREFOX names the program.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { join } from "node:path";
import { after, test } from "node:test";
import { FIXTURES, ONE_OF_EACH_FAMILY, assertMatchesReference, referenceOf } from "../support/checkpoints.js";
import { PATIENCE_MS, withPackage } from "../support/chromium.js";
import { projectWith } from "../support/npm.js";
import { scriptedModel } from "../support/scripted-model.js";
import { Server } from "../support/server.js";

// Playwright drives only its own build of Firefox.
const puppeteer = createRequire(join(projectWith("puppeteer-core@24.43.1"), "/"))("puppeteer-core");
const browser = await puppeteer.launch({
  browser: "firefox",
  executablePath: process.env.FIREFOX,
  protocolTimeout: PATIENCE_MS,
  // On Linux, WebGPU is off by default.
  extraPrefsFirefox: { "dom.webgpu.enabled": true, "gfx.webgpu.ignore-blocklist": true },
});
const models = await Server.start({ "/fixtures/": FIXTURES, "/scripted/": scriptedModel() });
const site = await Server.ofSite();
after(() => Promise.all([browser.close(), site.close(), models.close()]));
const page = await browser.newPage();
page.setDefaultTimeout(PATIENCE_MS);
await page.goto(site.url);

for (const fixture of ONE_OF_EACH_FAMILY) {
  test(`${fixture} gives the reference logits`, async (t) => {
    const input = { url: `${models.url}/fixtures/${fixture}`, ids: referenceOf(fixture).ids };
    const logits = await withPackage(page, input, async ({ loadModel }, { url, ids }) => {
      const model = await loadModel(url, { context: 256, text: false, precision: "exact", precompile: false });
      return [...(await model.logits(ids).finally(model.unload))];
    });
    t.diagnostic(assertMatchesReference(fixture, "exact", logits));
  });
}

test("shaders compile during the load", async (t) => {
  const input = { url: `${models.url}/fixtures/llama`, ids: referenceOf("llama").ids };
  const logits = await withPackage(page, input, async ({ loadModel }, { url, ids }) => {
    const model = await loadModel(url, { context: 256, text: false, chunk: 2, precompile: true });
    return [...(await model.logits(ids).finally(model.unload))];
  });
  t.diagnostic(assertMatchesReference("llama", "fast", logits));
});

test("the page quantises a model and chats", async () => {
  await page.locator("#model").click();
  await page.locator("#named-model input").fill(`${models.url}/scripted`);
  await page.locator("button::-p-text(Look up)").click();
  await page.locator("#formats label::-p-text(8-bit)").click();
  await page.locator("#plan-load").click();
  await page.locator("#model-details::-p-text(tokens), .notice").wait();
  await page.locator("#draft").fill("hi");
  await page.keyboard.press("Enter");
  await page.locator("body:not(.replying) .reply > .markdown, .notice").wait();
  const shown = await page.evaluate(() =>
    [...document.querySelectorAll(".reply > .markdown, .notice")].map((node) => node.textContent),
  );
  assert.deepEqual(shown, ["Hello there."]);
});
