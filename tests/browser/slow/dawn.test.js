// The wasm file on Dawn, which is Chromium's WebGPU, and the system's Vulkan driver. Unlike SwiftShader, that has f16.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { after, test } from "node:test";
import init, { Engine } from "../../../web/package/src/bindings.js";
import { LocalFiles } from "../../../web/package/src/local-files.js";
import { FIXTURES, ONE_OF_EACH_FAMILY, assertMatchesReference, referenceOf } from "../support/checkpoints.js";
import { projectWith } from "../support/npm.js";
import { ROOT } from "../support/server.js";

const dawn = await import(createRequire(join(projectWith("webgpu@0.6.2"), "/")).resolve("webgpu"));
// wgpu looks for the GPU as it would in a worker.
Object.assign(globalThis, dawn.globals, { WorkerGlobalScope: class {} });
Object.defineProperty(globalThis, "navigator", { value: { gpu: dawn.create(["backend=vulkan"]) } });
// In a browser this is a whole set. Dawn's lacks the method that wgpu calls.
const features = dawn.globals.GPUSupportedFeatures.prototype;
features.values ??= features[Symbol.iterator];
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

for (const fixture of ONE_OF_EACH_FAMILY) {
  for (const precision of /** @type {const} */ (["fast", "exact"])) {
    test(`${fixture} gives the reference logits with precision ${precision}`, async (t) => {
      const folder = join(FIXTURES, fixture);
      const files = readdirSync(folder, { withFileTypes: true })
        .filter((entry) => entry.isFile())
        .map(({ name }) => new File([readFileSync(join(folder, name))], name));
      const engine = await Engine.load(new LocalFiles(fixture, files), { context: 256, precision }, () => {});
      assert.ok(devices[0].features.has("shader-f16"));
      assert.deepEqual(engine.summary().device.features, ["subgroups", "packed int8 dot product"]);
      const logits = await engine.logits(Uint32Array.from(referenceOf(fixture).ids));
      t.diagnostic(assertMatchesReference(fixture, precision, [...logits]));
    });
  }
}
