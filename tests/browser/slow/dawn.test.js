// The wasm file on Dawn, which is Chromium's WebGPU, and the system's Vulkan driver. Unlike SwiftShader, that has f16.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import init, { Conversion, Engine } from "../../../web/package/src/bindings.js";
import { LocalFiles } from "../../../web/package/src/local-files.js";
import { FIXTURES, ONE_OF_EACH_FAMILY, assertMatchesReference, referenceOf } from "../support/checkpoints.js";
import { installDawn } from "../support/dawn.js";
import { ROOT } from "../support/server.js";

await installDawn("vulkan");
await init({ module_or_path: readFileSync(join(ROOT, "web/package/src/bindings_bg.wasm")) });

/** @type {GPUDevice[]} */
const devices = [];
const { requestDevice } = GPUAdapter.prototype;
GPUAdapter.prototype.requestDevice = async function (descriptor) {
  devices.unshift(await requestDevice.call(this, descriptor));
  return devices[0];
};
// A live device keeps Node.js running.
after(() => devices.forEach((device) => device.destroy()));

/** @param {string} fixture */
function filesOf(fixture) {
  const folder = join(FIXTURES, fixture);
  const files = readdirSync(folder, { withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map(({ name }) => new File([readFileSync(join(folder, name))], name));
  return new LocalFiles(fixture, files);
}

for (const fixture of ONE_OF_EACH_FAMILY) {
  for (const precision of /** @type {const} */ (["fast", "exact"])) {
    test(`${fixture} gives the reference logits with precision ${precision}`, async (t) => {
      const engine = await Engine.load(filesOf(fixture), { context: 256, precision }, () => {});
      assert.ok(devices[0].features.has("shader-f16"));
      assert.deepEqual(engine.summary().device.features, ["subgroups", "packed int8 dot product"]);
      const logits = await engine.logits(Uint32Array.from(referenceOf(fixture).ids));
      t.diagnostic(assertMatchesReference(fixture, precision, [...logits]));
    });
  }
}

for (const [feature, other] of /** @type {const} */ ([
  ["int8", "f16"],
  ["f16", "int8"],
])) {
  test(`the ${feature} kernels that a real GPU gets stay near the reference`, async (t) => {
    const { gpu } = navigator;
    const { requestAdapter } = gpu;
    gpu.requestAdapter = async (options) => {
      const adapter = await requestAdapter.call(gpu, options);
      const { subgroupMinSize, subgroupMaxSize } = Object(adapter?.info);
      const value = { description: "", isFallbackAdapter: false, subgroupMinSize, subgroupMaxSize };
      return Object.defineProperty(adapter, "info", { value });
    };
    t.after(() => (gpu.requestAdapter = requestAdapter));
    const q8 = await Conversion.open(filesOf("llama"), "q8", false);
    const files = { name: "llama", length: q8.length.bind(q8), read: q8.read.bind(q8), names: () => [] };
    const rates = { f32: 1e12, f16: 2e12, int8: 4e12, matrices: 0 };
    const engine = await Engine.load(files, { context: 256, rates, without: [other], precompile: false }, () => {});
    const logits = await engine.logits(Uint32Array.from(referenceOf("llama").ids));
    assert.match(engine.summary().device.features.join(), new RegExp(feature));
    t.diagnostic(assertMatchesReference("llama", "q8", [...logits]));
  });
}
