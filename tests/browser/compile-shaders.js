// Makes a compute pipeline in Chromium from every WGSL file of a folder.
//
//     node compile-shaders.js CHROMIUM FOLDER

import { once } from "node:events";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { chromium } from "playwright-core";

const FLAGS = [
  // Allows the software adapter, SwiftShader.
  "--enable-unsafe-webgpu",
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

/** @typedef {{ name: string, code: string }} Shader */

/**
 * Runs in the page, on a device with WebGPU's default limits.
 * @param {Shader[]} shaders
 * @returns {Promise<string[]>} a message for each shader that fails
 */
async function compile(shaders) {
  const adapter = await navigator.gpu.requestAdapter();
  if (!adapter) throw new Error("Chromium has no WebGPU adapter");
  const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
  // A lost device reports no errors, so everything would seem to pass.
  const lost = device.lost.then(({ message }) => Promise.reject(new Error(`the device was lost: ${message}`)));

  const failures = [];
  for (const { name, code } of shaders) {
    const module = device.createShaderModule({ code });
    const pipeline = device.createComputePipelineAsync({ layout: "auto", compute: { module, entryPoint: "main" } });
    const refusal = await Promise.race([lost, pipeline.then(() => null, String)]);
    if (refusal === null) continue;
    const errors = (await module.getCompilationInfo()).messages.filter(({ type }) => type === "error");
    const places = errors.map(({ lineNum, linePos, message }) => `${name}:${lineNum}:${linePos}: ${message}`);
    failures.push(places.join("\n") || `${name}: ${refusal}`);
  }
  await Promise.race([lost, device.queue.onSubmittedWorkDone()]);
  return failures;
}

/**
 * @param {string} executablePath
 * @param {Shader[]} shaders
 * @returns {Promise<string[]>} what `compile` gives
 */
async function compileInChromium(executablePath, shaders) {
  const browser = await chromium.launch({ executablePath, args: FLAGS });
  // WebGPU needs a secure context, which a page from the loopback address is.
  const server = createServer((_, response) => response.end("shaders")).listen(0, "127.0.0.1");
  try {
    await once(server, "listening");
    const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
    const page = await browser.newPage();
    await page.goto(`http://127.0.0.1:${port}/`);
    return await page.evaluate(compile, shaders);
  } finally {
    await browser.close();
    server.close();
  }
}

const [executablePath, folder] = process.argv.slice(2);
if (!folder) {
  console.error("usage: node compile-shaders.js CHROMIUM FOLDER");
  process.exit(2);
}
const names = existsSync(folder) ? readdirSync(folder).filter((name) => name.endsWith(".wgsl")) : [];
if (names.length === 0) {
  console.error(`error: ${folder} has no .wgsl files; \`cargo test --release --lib shader_variants\` writes them`);
  process.exit(1);
}
const shaders = names.map((name) => ({ name, code: readFileSync(join(folder, name), "utf8") }));
const failures = await compileInChromium(executablePath, shaders);
for (const failure of failures) console.error(failure);
console.log(`shaders: ${shaders.length - failures.length} passed, ${failures.length} failed`);
process.exitCode = failures.length === 0 ? 0 : 1;
