// Dawn, which is Chromium's WebGPU, in Node.js. Unlike Chromium's software adapter, it can have f16.

import { createRequire } from "node:module";
import { join } from "node:path";
import { projectWith } from "./npm.js";

/**
 * Gives this process WebGPU's classes and `navigator.gpu`.
 * @param {"vulkan" | "null"} backend the system's driver, or none, which only checks what it is given
 */
export async function installDawn(backend) {
  const dawn = await import(createRequire(join(projectWith("webgpu@0.6.2"), "/")).resolve("webgpu"));
  // wgpu looks for the GPU as it would in a worker.
  Object.assign(globalThis, dawn.globals, { WorkerGlobalScope: class {} });
  const gpu = dawn.create([`backend=${backend}`, "enable-dawn-features=vulkan_enable_f16_on_nvidia"]);
  Object.defineProperty(globalThis, "navigator", { value: { gpu } });
  // In a browser these are whole sets. Dawn's lack the iterators that wgpu asks for.
  const features = dawn.globals.GPUSupportedFeatures.prototype;
  features.values ??= features[Symbol.iterator];
  Object.defineProperty(gpu, "wgslLanguageFeatures", { value: new Set(gpu.wgslLanguageFeatures.keys()) });
}
