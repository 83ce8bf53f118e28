// The package's requests beyond a plain chat: schemas, forced calls, log-probabilities, batches and embeddings.

import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { FIXTURES } from "./support/checkpoints.js";
import { launchChromium, scratchFolder, withPackage } from "./support/chromium.js";
import { ROOT, Server } from "./support/server.js";

const EMBEDDERS = join(ROOT, "tests/embedding");

/** The Llama fixture with a token for each printable ASCII character. Its weights are random, so only a grammar gives JSON. */
function babbler() {
  const folder = scratchFolder();
  cpSync(join(FIXTURES, "llama"), folder, { recursive: true });
  const tokens = [
    "<unk>",
    "<s>",
    "</s>",
    "Ġ",
    "Ċ",
    ...Array.from({ length: 94 }, (_, index) => String.fromCharCode(33 + index)),
  ];
  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: false, use_regex: false };
  const special = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  const tokenizer = {
    added_tokens: tokens.slice(0, 3).map((content, id) => ({ id, content, ...special })),
    pre_tokenizer: byteLevel,
    decoder: byteLevel,
    model: { type: "BPE", vocab: Object.fromEntries(tokens.map((token, id) => [token, id])), merges: [] },
  };
  writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(tokenizer));
  writeFileSync(
    join(folder, "chat_template.jinja"),
    "{# <tool_call> #}{% if tools %}T{% endif %}{{ messages[-1].content }}",
  );
  return folder;
}

const models = await Server.start({ "/babbler/": babbler(), "/embedders/": EMBEDDERS });
const [site, browser] = [await Server.ofSite(), await launchChromium()];
after(() => Promise.all([browser.close(), site.close(), models.close()]));
const page = await browser.newPage();
await page.goto(site.url);

test("requests run side by side, with log-probabilities, and a grammar is fetched only when it is used", async () => {
  const hasGrammar = () => site.requests.some(({ path }) => path.endsWith("grammar-module_bg.wasm"));
  const plain = await withPackage(page, `${models.url}/babbler`, async ({ loadModel }, url) => {
    const model = await loadModel(url, { context: 256, precision: "exact" });
    Object.assign(globalThis, { model });
    const asking = (/** @type {string} */ content, max_tokens = 4) => {
      const messages = [{ role: /** @type {const} */ ("user"), content }];
      return { messages, max_tokens, temperature: 0, logit_bias: { 2: -100 }, logprobs: true, top_logprobs: 2 };
    };
    const { completions } = model.chat;
    const alone = await completions.create(asking("warp"));
    /** @type {string[]} */
    const order = [];
    const [, beside] = await Promise.all([
      completions.create(asking("weft", 24)).finally(() => order.push("long")),
      completions.create({ ...asking("warp"), n: 2 }).finally(() => order.push("short")),
    ]);
    return { order, choices: [...alone.choices, ...beside.choices] };
  });
  assert.deepEqual(plain.order, ["short", "long"]);
  const [alone, ...others] = plain.choices.map(({ logprobs }) => logprobs?.content ?? []);
  assert.deepEqual([alone.length, alone[0].top_logprobs.length, others.length], [4, 2, 2]);
  for (const other of others) {
    alone.forEach(({ logprob }, index) => assert.ok(logprob < 0 && Math.abs(logprob - other[index].logprob) < 1e-3));
  }
  assert.equal(hasGrammar(), false);

  const { json, call, refusal } = await withPackage(page, null, async () => {
    const { completions } = Object(globalThis).model.chat;
    const properties = { colour: { enum: ["red", "blue"] } };
    const schema = { type: "object", properties, required: ["colour"], additionalProperties: false };
    const request = { messages: [{ role: "user", content: "dye" }], max_tokens: 120, temperature: 0 };
    const tools = [{ type: "function", function: { name: "dye", parameters: schema } }];
    const [json, call, refusal] = await Promise.all([
      completions.create({ ...request, response_format: { type: "json_object", schema: JSON.stringify(schema) } }),
      completions.create({ ...request, tools, tool_choice: "required", parallel_tool_calls: false }),
      completions
        .create({ ...request, response_format: { type: "json_object", schema: { type: "wool" } } })
        .catch(String),
    ]);
    return { json: json.choices[0].message.content, call: call.choices[0].message.tool_calls[0].function, refusal };
  });
  assert.match(JSON.parse(json).colour, /^(red|blue)$/);
  assert.match(`${call.name} ${JSON.parse(call.arguments).colour}`, /^dye (red|blue)$/);
  assert.match(refusal, /^WarpweftError.*wool/);
  assert.equal(hasGrammar(), true);
});

test("embeddings and scores match sentence-transformers, and a copy needs no network", async () => {
  const references = JSON.parse(readFileSync(join(EMBEDDERS, "fixtures.json"), "utf8"));
  for (const name of ["bert", "qwen3", "bert-reranker", "bert"]) {
    const { results: expected, ...reference } = references[name];
    models.takeBytes();
    const input = { url: `${models.url}/embedders/${name}`, ...reference };
    const { results, refusal } = await withPackage(page, input, async ({ loadEmbedder }, input) => {
      const { url, texts, query, prompt_name } = input;
      const model = await loadEmbedder(url, { precision: "exact" });
      const run = async (/** @type {boolean} */ truncate) => {
        if (model.task === "embed") {
          const { data } = await model.embeddings.create({ input: texts, prompt_name, truncate });
          return data.map(({ embedding }) => embedding);
        }
        const { results } = await model.rerank({ query, documents: texts, truncate });
        return results.sort((a, b) => a.index - b.index).map((it) => [it.relevance_score]);
      };
      const [results, refusal] = await Promise.all([run(true), run(false).catch(String)]).finally(model.unload);
      return { results, refusal };
    });
    const errors = expected
      .flat()
      .map((/** @type {number} */ value, /** @type {number} */ at) => Math.abs(value - results.flat()[at]));
    assert.ok(Math.max(...errors) < 1e-4, `${name} is off by ${Math.max(...errors)}`);
    assert.match(String(refusal), /^WarpweftError.*tokens/);
  }
  assert.deepEqual(models.requests, []);
});
