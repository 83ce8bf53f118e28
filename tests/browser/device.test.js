// How the package compiles its shaders, and how it meets a browser whose WebGPU fails in some way.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { FIXTURES, assertMatchesReference, referenceOf } from "./support/checkpoints.js";
import { launchChromium, withPackage } from "./support/chromium.js";
import { scriptedModel } from "./support/scripted-model.js";
import { ROOT, Server } from "./support/server.js";

/** @import { LoadOptions } from "../../web/package/src/types.js" */

const WORKER = readFileSync(join(ROOT, "web/package/src/worker.js"), "utf8");
const models = await Server.start({ "/fixtures/": FIXTURES, "/scripted/": scriptedModel() });
const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close(), models.close()]));
await browser.grantPermissions(["clipboard-read", "clipboard-write"]);
const page = await browser.newPage();
await page.goto(site.url);

/**
 * Has each new worker run `change` before the engine's code.
 * @param {() => void} change
 */
function changeWebGpu(change) {
  /** @type {Record<string, string>} */
  const scripts = { "/package/src/worker.js": `import "/change.js";\n${WORKER}`, "/change.js": `(${change})();` };
  const headers = { "content-type": "text/javascript", "cache-control": "no-store" };
  site.intercept = ({ url = "" }, response) => scripts[url] && response.writeHead(200, headers).end(scripts[url]);
}

/**
 * Gives the logits of the Llama fixture, or the code and the message of the failure to load it.
 * @param {LoadOptions} options
 */
function runLlama(options = {}) {
  const input = { url: `${models.url}/fixtures/llama`, ids: referenceOf("llama").ids, options };
  return withPackage(page, input, async ({ loadModel }, { url, ids, options }) => {
    const model = await loadModel(url, { context: 256, text: false, keep: false, ...options }).catch((it) => it);
    if (model instanceof Error) return { failure: `${Object(model).code}: ${model.message}`, logits: [], features: [] };
    return { logits: [...(await model.logits(ids).finally(model.unload))], features: model.device.features };
  });
}

test("shaders compile in the background during the load, and none afterwards", async () => {
  changeWebGpu(() => {
    for (const name of /** @type {const} */ (["createComputePipeline", "createComputePipelineAsync"])) {
      const create = GPUDevice.prototype[name];
      GPUDevice.prototype[name] = function (descriptor) {
        const request = new XMLHttpRequest();
        request.open("GET", `/${name}/${descriptor.label}`, false);
        request.send();
        return Reflect.apply(create, this, [descriptor]);
      };
    }
  });
  const reply = await withPackage(page, `${models.url}/scripted`, async ({ loadModel }, url) => {
    const model = await loadModel(url, { context: 128, chunk: 4, keep: false, precompile: true });
    await new Promise((resolve) => Object.assign(new Image(), { onerror: resolve, src: "/loaded" }));
    const messages = ["hi", "hi", "hi", "hi", "hi"].map((content) => ({
      role: /** @type {const} */ ("user"),
      content,
    }));
    return (await model.chat.completions.create({ messages }).finally(model.unload)).choices[0].message.content;
  });
  assert.equal(reply, "Hello there.");
  const paths = site.requests.map(({ path }) => path);
  assert.ok(paths.includes("/createComputePipelineAsync/util/embedding"), String(paths));
  assert.deepEqual(paths.slice(paths.indexOf("/loaded")), ["/loaded"]);
});

test("a shader that the browser rejects gives way to one without its feature", async (t) => {
  changeWebGpu(() => {
    const { createShaderModule } = GPUDevice.prototype;
    GPUDevice.prototype.createShaderModule = function ({ label, code }) {
      const isRejected = label?.startsWith("sampling/") && code.includes("enable subgroups");
      return createShaderModule.call(this, { label, code: isRejected ? "not WGSL" : code });
    };
  });
  const { failure, logits, features } = await runLlama({ precompile: true, chunk: 1 });
  assert.equal(failure, undefined);
  assert.deepEqual(features, ["packed int8 dot product"]);
  t.diagnostic(assertMatchesReference("llama", "fast", logits));
});

test("a pipeline that nothing can replace fails the load, with the browser's reason", async () => {
  changeWebGpu(() => {
    const create = GPUDevice.prototype.createComputePipelineAsync;
    GPUDevice.prototype.createComputePipelineAsync = async function (descriptor) {
      if (descriptor.label === "util/embedding") throw new GPUPipelineError("too hard", { reason: "internal" });
      return create.call(this, descriptor);
    };
  });
  const { failure } = await runLlama({ precompile: true, chunk: 1 });
  assert.match(String(failure), /^device: .*the util\/embedding kernel does not compile: too hard/);
});

test("an allocation that fails late fails the load, as a lack of memory", async () => {
  changeWebGpu(() => {
    const { createBuffer } = GPUDevice.prototype;
    GPUDevice.prototype.createBuffer = function (descriptor) {
      const event = new GPUUncapturedErrorEvent("uncapturederror", { error: new GPUOutOfMemoryError("full") });
      if (descriptor.label?.includes("cache")) queueMicrotask(() => this.dispatchEvent(event));
      return createBuffer.call(this, descriptor);
    };
  });
  assert.match(String((await runLlama()).failure), /^out-of-memory: /);
});

test("a device that is lost during the self-check fails the load", async () => {
  changeWebGpu(() => {
    const { createShaderModule } = GPUDevice.prototype;
    GPUDevice.prototype.createShaderModule = function (descriptor) {
      this.destroy();
      return createShaderModule.call(this, descriptor);
    };
  });
  assert.match(String((await runLlama()).failure), /^device: .*lost/);
});

test("a browser that refuses limits which it does not know is asked only for its own, at their largest", async () => {
  changeWebGpu(() => {
    Reflect.deleteProperty(GPUSupportedLimits.prototype, "maxStorageBuffersInVertexStage");
    const { requestDevice } = GPUAdapter.prototype;
    GPUAdapter.prototype.requestDevice = async function (descriptor) {
      if ("maxStorageBuffersInVertexStage" in Object(descriptor?.requiredLimits)) throw new Error("an unknown limit");
      const device = await requestDevice.call(this, descriptor);
      const names = /** @type {const} */ (["maxStorageBufferBindingSize", "maxComputeWorkgroupStorageSize"]);
      if (names.some((name) => device.limits[name] < this.limits[name])) throw new Error("a limit is too low");
      return device;
    };
  });
  const { failure, logits, features } = await runLlama({ without: ["int8", "subgroups"] });
  assert.deepEqual([failure, features], [undefined, []]);
  assertMatchesReference("llama", "fast", logits);
});

test("the page's check reports a GPU that computes nothing, and the report can be copied", async () => {
  changeWebGpu(() => {
    const pipeline = { getBindGroupLayout: () => ({}) };
    Object.assign(GPUDevice.prototype, {
      createShaderModule: () => ({}),
      createBindGroup: () => ({}),
      createComputePipeline: () => pipeline,
      createComputePipelineAsync: async () => pipeline,
    });
    Object.assign(GPUComputePassEncoder.prototype, { setPipeline() {}, setBindGroup() {}, dispatchWorkgroups() {} });
  });
  await page.getByRole("button", { name: "Check this GPU" }).click();
  await page.getByRole("button", { name: "Copy the report" }).click();
  assert.match(await page.getByRole("status").last().innerText(), /This GPU fails some checks/);
  const report = await page.evaluate(() => navigator.clipboard.readText());
  assert.equal(report, await page.locator("#check-report").textContent());
  assert.match(report, /^warpweft \S+ on Mozilla.*swiftshader\n[^]*\nFAILED +Llama [^]*\n0 of \d+ checks passed/);
});
