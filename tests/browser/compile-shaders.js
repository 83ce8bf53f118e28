// Has Chromium check every WGSL file of a folder. With --pipelines its driver compiles them too, which is slow.
// Its software adapter has no f16, so the files that need that go to the same compiler in Dawn.
//
//     node compile-shaders.js FOLDER [--pipelines]

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { launchChromium } from "./support/chromium.js";
import { installDawn } from "./support/dawn.js";
import { Server } from "./support/server.js";

/** @typedef {{ name: string, code: string }} Shader */
/** @typedef {{ shaders: Shader[], makesPipelines: boolean, features: GPUFeatureName[] }} Job */

/**
 * Runs in the page or on Dawn, on a device with WebGPU's default limits.
 * @param {Job} job
 * @returns {Promise<string[]>} a message for each shader that fails
 */
async function compile({ shaders, makesPipelines, features }) {
  const adapter = await navigator.gpu.requestAdapter();
  if (!adapter) throw new Error("Chromium has no WebGPU adapter");
  const device = await adapter.requestDevice({ requiredFeatures: features });
  // A lost device reports no errors, so everything would seem to pass.
  const lost = device.lost.then(({ message }) => Promise.reject(new Error(`the device was lost: ${message}`)));

  /** @type {string[]} */
  const failures = [];
  for (const { name, code } of shaders) {
    const module = device.createShaderModule({ code });
    const { messages } = await Promise.race([lost, module.getCompilationInfo()]);
    const errors = messages.filter(({ type }) => type === "error");
    if (errors.length > 0) {
      failures.push(errors.map((it) => `${name}:${it.lineNum}:${it.linePos}: ${it.message}`).join("\n"));
    } else if (makesPipelines) {
      const pipeline = device.createComputePipelineAsync({ layout: "auto", compute: { module, entryPoint: "main" } });
      await Promise.race([lost, pipeline.catch((refusal) => failures.push(`${name}: ${refusal}`))]);
    }
  }
  await Promise.race([lost, device.queue.onSubmittedWorkDone()]);
  // A live device keeps Node.js running.
  device.destroy();
  return failures;
}

/**
 * @param {Job} job
 * @returns {Promise<string[]>} what `compile` gives
 */
async function compileInChromium(job) {
  const [browser, server] = [await launchChromium(), await Server.ofSite()];
  try {
    const page = await browser.newPage();
    // WebGPU needs a secure context, which any page from the loopback address is.
    await page.goto(`${server.url}/page/icon.svg`);
    return await page.evaluate(compile, job);
  } finally {
    await browser.close();
    server.close();
  }
}

const [folder, flag] = process.argv.slice(2);
if (!folder) {
  console.error("usage: node compile-shaders.js FOLDER [--pipelines]");
  process.exit(2);
}
const names = existsSync(folder) ? readdirSync(folder).filter((name) => name.endsWith(".wgsl")) : [];
if (names.length === 0) {
  console.error(`error: ${folder} has no .wgsl files; \`cargo test --lib shader_variants\` writes them`);
  process.exit(1);
}
const shaders = names.map((name) => ({ name, code: readFileSync(join(folder, name), "utf8") }));
const makesPipelines = flag === "--pipelines";
const withF16 = shaders.filter(({ code }) => code.includes("enable f16;"));
const others = shaders.filter((shader) => !withF16.includes(shader));
const failures = await compileInChromium({ shaders: others, makesPipelines, features: ["subgroups"] });
await installDawn("null");
failures.push(...(await compile({ shaders: withF16, makesPipelines, features: ["subgroups", "shader-f16"] })));
for (const failure of failures) console.error(failure);
console.log(`shaders: ${shaders.length - failures.length} passed, ${failures.length} failed`);
process.exitCode = failures.length === 0 ? 0 : 1;
