// The check of the GPU, whole, on Chromium's software adapter.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launchChromium, withPackage } from "../support/chromium.js";
import { Server } from "../support/server.js";

const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close()]));

test("every weight format and model family passes", async (t) => {
  const page = await browser.newPage();
  await page.goto(site.url);
  const { report, seen } = await withPackage(page, null, async ({ checkGpu }) => {
    /** @type {unknown[]} */
    const seen = [];
    return { report: await checkGpu({ onResult: (result) => seen.push(result) }), seen };
  });
  t.diagnostic(report.text);
  assert.ok(report.passed && seen.length > 0);
  assert.deepEqual(seen, report.checks);
});
