// Large files in Chromium.

import assert from "node:assert/strict";
import { closeSync, copyFileSync, openSync, writeSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import * as checkpoints from "../support/checkpoints.js";
import { launchChromium, scratchFolder, withPackage } from "../support/chromium.js";
import { Server } from "../support/server.js";

const MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct";

/** The Llama fixture behind a tensor that nothing reads. That is a hole in the file, and takes no disk space. */
function fixturePastFourGibibytes() {
  const [folder, fixture, gap] = [scratchFolder(), join(checkpoints.FIXTURES, "llama"), 2 ** 32 + 4096];
  const { header, data } = checkpoints.readSafetensors(join(fixture, "model.safetensors"));
  for (const entry of Object.values(header)) entry.data_offsets = entry.data_offsets.map((offset) => offset + gap);
  const unread = { dtype: "F32", shape: [gap / 4], data_offsets: [0, gap] };
  const opening = checkpoints.encodeHeader({ "model.layers.0.self_attn.rotary_emb.inv_freq": unread, ...header });
  const file = openSync(join(folder, "model.safetensors"), "w");
  writeSync(file, opening);
  writeSync(file, data, 0, data.length, opening.length + gap);
  closeSync(file);
  copyFileSync(join(fixture, "config.json"), join(folder, "config.json"));
  return folder;
}

const far = fixturePastFourGibibytes();
const hub = await Server.start({ "/far/": far, [`/${MODEL}/`]: checkpoints.released(MODEL) });
const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close(), hub.close()]));
const page = await browser.newPage();
await page.goto(site.url);

test("tensors past 4 GiB load from a URL, from their copy and from a local folder", async (t) => {
  await page.evaluate(() =>
    document.body.append(
      Object.assign(document.createElement("input"), { id: "far", type: "file", webkitdirectory: true }),
    ),
  );
  await page.locator("#far").setInputFiles(far);
  const { ids } = checkpoints.referenceOf("llama");
  for (const [url, downloads] of [
    [`${hub.url}/far`, true],
    [`${hub.url}/far`, false],
    ["", false],
  ]) {
    const logits = await withPackage(page, { url, ids }, async ({ loadModel }, { url, ids }) => {
      const source = url || Object(document.querySelector("#far")).files;
      const model = await loadModel(source, { context: 256, text: false, precision: "exact" });
      return [...(await model.logits(ids).finally(model.unload))];
    });
    t.diagnostic(checkpoints.assertMatchesReference("llama", "exact", logits));
    assert.equal(hub.takeBytes() > 0, downloads);
  }
});

for (const quant of /** @type {const} */ (["none", "q8", "q4"])) {
  test(`wasm memory stays under 512 MB while SmolLM2-360M loads with quant ${quant}`, async (t) => {
    for (const from of ["the server", "the copy"]) {
      const input = { id: MODEL, options: { hub: hub.url, quant, context: 512 } };
      const { wasmBytes, seconds } = await withPackage(page, input, async ({ loadModel }, { id, options }) => {
        const [start, model] = [performance.now(), await loadModel(id, options)];
        model.unload();
        return { wasmBytes: model.wasmBytes, seconds: (performance.now() - start) / 1000 };
      });
      t.diagnostic(`from ${from}: ${Math.round(wasmBytes / 1e6)} MB, ${seconds.toFixed(1)} s`);
      assert.ok(wasmBytes < 512e6);
      assert.equal(hub.takeBytes() > 0, from === "the server");
    }
  });
}
