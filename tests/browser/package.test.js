// The package in Chromium.

import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { FIXTURES, ONE_OF_EACH_FAMILY, assertMatchesReference, quantize, referenceOf } from "./support/checkpoints.js";
import { launchChromium, withPackage } from "./support/chromium.js";
import { scriptedModel } from "./support/scripted-model.js";
import { Server } from "./support/server.js";

/** @import { ChatRequest, LoadOptions } from "../../web/package/src/types.js" */

const LLAMA = join(FIXTURES, "llama");
const quantised = quantize(LLAMA, "--quant", "q4", "--shard-size", "50KB");
const models = await Server.start({ "/fixtures/": FIXTURES, "/q4/": quantised, "/scripted/": scriptedModel() });
const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close(), models.close()]));
const page = await browser.newPage();
await page.goto(site.url);

/**
 * @param {string} path on the server of models
 * @param {number[]} ids
 * @param {LoadOptions} options
 */
function logitsOf(path, ids, options) {
  return withPackage(page, { url: models.url + path, ids, options }, async ({ loadModel }, { url, ids, options }) => {
    const model = await loadModel(url, { context: 256, text: false, ...options });
    const logits = [...(await model.logits(ids).finally(model.unload))];
    return { logits, features: model.device.features };
  });
}

for (const fixture of ONE_OF_EACH_FAMILY) {
  test(`${fixture} gives the reference logits`, async (t) => {
    const { logits, features } = await logitsOf(`/fixtures/${fixture}`, referenceOf(fixture).ids, {
      precision: "exact",
    });
    assert.deepEqual(features, ["subgroups", "packed int8 dot product"]);
    t.diagnostic(assertMatchesReference(fixture, "exact", logits));
  });
}

test("so does a device with default limits and no optional feature", async (t) => {
  const { logits, features } = await logitsOf("/fixtures/llama", referenceOf("llama").ids, {
    portable: true,
    keep: false,
  });
  assert.deepEqual(features, []);
  t.diagnostic(assertMatchesReference("llama", "fast", logits));
});

test("prefill and decoding on int8 dot products stay near the reference", async (t) => {
  for (const chunk of [512, 1]) {
    const options = { quant: /** @type {const} */ ("q8"), keep: false, chunk };
    const ids = referenceOf("llama").ids;
    const { logits } = await logitsOf("/fixtures/llama", ids, options);
    t.diagnostic(assertMatchesReference("llama", "q8", logits));
  }
});

test("a load that quantises, fails and resumes keeps a small copy that equals a folder from `quantize`", async () => {
  const load = async (/** @type {string} */ path) => (await logitsOf(path, [1, 2, 3], { quant: "q4" })).logits;
  const copy = async () => {
    const copies = await withPackage(page, null, (warpweft) => warpweft.listCopies());
    return copies.filter(({ name }) => name === "llama")[0];
  };
  const { size } = statSync(join(LLAMA, "model.safetensors"));
  models.takeBytes();
  models.intercept = (_, response) => models.requests.length > 25 && response.writeHead(410).end();
  await assert.rejects(load("/fixtures/llama"), /the server answers 410/);
  models.intercept = () => undefined;
  assert.equal((await copy()).isComplete, false);

  models.takeBytes();
  const resumed = await load("/fixtures/llama");
  assert.ok(models.takeBytes() < 0.8 * size);
  const { isComplete, bytes } = await copy();
  assert.ok(isComplete && bytes < 0.4 * size);

  assert.deepEqual(await load("/fixtures/llama"), resumed);
  assert.deepEqual(models.requests, []);
  assert.deepEqual(await load("/q4"), resumed);
});

test("an incomplete q4 copy of format version 1 is started anew, and a complete one is kept", async () => {
  const load = async () => (await logitsOf("/fixtures/qwen2", [1, 2, 3], { quant: "q4" })).logits;
  const makeOlder = (/** @type {boolean} */ isComplete) =>
    page.evaluate(async (isComplete) => {
      const done = (/** @type {IDBRequest} */ it) =>
        new Promise((resolve) => (it.onsuccess = () => resolve(it.result)));
      const database = await done(indexedDB.open("warpweft-models"));
      const copies = database.transaction("copies", "readwrite").objectStore("copies");
      for (const id of await done(copies.getAllKeys())) {
        if (!id.startsWith("q4 ") || !id.includes("qwen2")) continue;
        copies.put({ ...(await done(copies.get(id))), formatVersion: undefined, isComplete }, id);
      }
      await new Promise((resolve) => (copies.transaction.oncomplete = resolve));
      database.close();
    }, isComplete);
  const expected = await load();
  const { size } = statSync(join(FIXTURES, "qwen2", "model.safetensors"));
  for (const isComplete of [true, false]) {
    await makeOlder(isComplete);
    models.takeBytes();
    assert.deepEqual(await load(), expected);
    assert.equal(models.takeBytes() > 0.5 * size, !isComplete);
  }
});

test("requests and replies have OpenAI's shapes", async () => {
  const seen = await withPackage(page, `${models.url}/scripted`, async ({ loadModel }, url) => {
    const model = await loadModel(url, { context: 128 });
    const { completions } = model.chat;
    /** @type {(content: string, more?: object) => ChatRequest} */
    const asking = (content, more) => ({ model: "any", messages: [{ role: "user", content }], ...more });
    const failure = (/** @type {Promise<unknown>} */ call) =>
      call.catch((it) => `${it.name} ${it.code}: ${it.message}`);

    const chunks = [];
    const usage = { stream_options: { include_usage: true } };
    for await (const chunk of await completions.create({ ...asking("hi", usage), stream: true })) chunks.push(chunk);
    const tools = [{ type: "function", function: { name: "forecast" } }];
    const [call, stopped] = await Promise.all([
      completions.create(asking("weather", { tools })),
      completions.create(asking("forever", { stop: "and" })),
    ]);
    const failures = [
      await failure(completions.create(asking("hi", { temperature: -1 }))),
      await failure(completions.create(asking("hi", { n: 0 }))),
      await failure(completions.create(asking("a ".repeat(200)))),
      await failure(completions.create(asking("hi"), { signal: AbortSignal.abort() })),
      await failure(model.logits([-1])),
    ];
    const unfinished = failure(completions.create(asking("forever")));
    model.unload();
    return { chunks, call: call.choices[0], stopped: stopped.choices[0], failures: [...failures, await unfinished] };
  });

  const deltas = seen.chunks.flatMap(({ choices }) =>
    choices.map(({ delta, finish_reason }) => finish_reason ?? delta),
  );
  assert.deepEqual(deltas, [{ role: "assistant", content: "" }, { content: "Hello" }, { content: " there." }, "stop"]);
  assert.deepEqual(seen.chunks.at(-1)?.usage, {
    ...{ prompt_tokens: 2, completion_tokens: 3, total_tokens: 5 },
    prompt_tokens_details: { cached_tokens: 0 },
  });
  const [{ name, arguments: json }] = seen.call.message.tool_calls?.map((call) => call.function) ?? [];
  assert.deepEqual([seen.call.finish_reason, name, JSON.parse(json)], ["tool_calls", "forecast", { city: "Oslo" }]);
  assert.equal(seen.stopped.message.content, "again ");
  const expected = [
    /^WarpweftError request: temperature is -1/,
    /^WarpweftError request: .*`n`/,
    /^WarpweftError too-long: .*201 tokens and the context holds 128/,
    /^AbortError/,
    /^WarpweftError request: -1 is not a token id/,
    /^WarpweftError unloaded/,
  ];
  expected.forEach((pattern, index) => assert.match(String(seen.failures[index]), pattern));
});

test("a model that is past the budget, or cannot chat, is refused before its weights are fetched", async () => {
  const refusal = (/** @type {LoadOptions} */ options) => logitsOf("/fixtures/qwen3", [1], options);
  models.takeBytes();
  await assert.rejects(refusal({ gpuMemory: 1e6 }), /the model needs .* and the GPU has 1.0 MB/);
  await assert.rejects(refusal({ text: true }), /qwen3 has no tokenizer.json/);
  assert.ok(models.takeBytes() < 30_000);
});
