// Times one engine on one model. Speeds are medians of whole greedy requests, after a warm-up.

import { median, report, served, step, warpweft } from "./report.js";

/** @import { Usage } from "../../../web/package/src/types.js" */

/** @typedef {(text: string, maxTokens: number) => Promise<{ usage: Usage, timings?: object }>} Answer */

const SHORT_PROMPT = 20;
/** A GPU takes a second to reach its full clock. */
const WARM_UP_MS = 1500;
/** After this long, three repetitions are enough. */
const PATIENCE_MS = 5000;
/** One token each. */
const WORDS = "the of and to in is that for it as with on be by this are or from at not".split(" ");
const TEMPLATE_TOKENS = 15;

/**
 * Each engine loads its model with its defaults, and gives a function that answers one prompt greedily.
 * @type {Record<string, () => Promise<Answer>>}
 */
const engines = {
  async warpweft() {
    const { loadModel } = await warpweft();
    const { context, keep, without } = step;
    const model = await loadModel(step.model, { quant: "q4", context, keep, without });
    await report({
      on_gpu: !model.device.software,
      uses: model.device.features,
      rates: model.device.rates,
      gpu_bytes: model.gpuBytes,
    });
    return async (text, max_tokens) => {
      /** @type {import("../../../web/package/src/types.js").ChatMessage[]} */
      const messages = [
        { role: "system", content: text },
        { role: "user", content: "Go" },
      ];
      const { usage } = await model.chat.completions.create({ messages, max_tokens, temperature: 0 });
      return { usage };
    };
  },

  async wllama() {
    const { Wllama } = await served("/wllama/index.js");
    /** @type {string[]} */
    const lines = [];
    const log = (/** @type {unknown[]} */ ...words) => {
      if (typeof words[0] !== "string") return;
      lines.push(words.join(" "));
      console.log(lines.at(-1));
    };
    const logger = { debug: log, log, warn: log, error: log };
    const wllama = new Wllama({ default: "/wllama/wllama.wasm" }, { logger });
    wllama.setCompat(null);
    await wllama.loadModelFromUrl(new URL(step.model, location.href).href, { n_ctx: step.context, n_parallel: 1 });
    const uses = lines.filter((line) => /offloaded|buffer size|splits =|flash.att/i.test(line));
    const on_gpu = uses.some((line) => /WebGPU.* model buffer size/.test(line));
    await report({ on_gpu, uses, version: Wllama.getLibllamaVersion(), threads: wllama.getNumThreads() });
    if (!on_gpu && !step.allow_cpu) throw new Error("wllama put no weights on the GPU; it needs shader-f16");
    return (text, max_tokens) => {
      const prompt = `<|im_start|>system\n${text}<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n`;
      return wllama.createCompletion({ prompt, max_tokens, temperature: 0, cache_prompt: false });
    };
  },
};

export async function measure() {
  await report({ stage: "loading" });
  const start = performance.now();
  const answer = await engines[step.engine]();
  await report({ load_s: (performance.now() - start) / 1000, stage: "the first request" });

  /**
   * @param {number} promptTokens
   * @param {number} replyTokens
   */
  async function timed(promptTokens, replyTokens) {
    const length = Math.max(promptTokens - TEMPLATE_TOKENS, 4);
    const text = Array.from({ length }, () => WORDS[Math.floor(Math.random() * WORDS.length)]).join(" ");
    const start = performance.now();
    const { usage, timings } = await answer(text, replyTokens);
    const [ms, cached] = [performance.now() - start, usage.prompt_tokens_details?.cached_tokens ?? 0];
    return { ms, read: usage.prompt_tokens - cached, cached, written: usage.completion_tokens, timings };
  }

  /**
   * @param {number} promptTokens
   * @param {number} replyTokens
   */
  async function repeated(promptTokens, replyTokens) {
    const start = performance.now();
    const runs = [];
    while (runs.length < (performance.now() - start < PATIENCE_MS ? 5 : 3)) {
      await timed(SHORT_PROMPT, 1); // llama.cpp puts the last conversation away as the next one begins
      runs.push(await timed(promptTokens, replyTokens));
    }
    return runs;
  }

  await report({ cold_first_token_ms: (await timed(step.prompt, 1)).ms, stage: "warming up" });
  await timed(SHORT_PROMPT, 8);
  for (const start = performance.now(); performance.now() - start < WARM_UP_MS;) await timed(step.prompt, 8);

  await report({ stage: "prefill" });
  const long = await repeated(step.prompt, 1);
  const prefill_tps = median(long.map(({ read, ms }) => (1000 * read) / ms));
  await report({ first_token_ms: median(long.map(({ ms }) => ms)), prefill_tps, prefill_runs: long, stage: "decode" });

  const short_first_token_ms = median((await repeated(SHORT_PROMPT, 1)).map(({ ms }) => ms));
  const runs = await repeated(SHORT_PROMPT, step.generate + 1);
  const replies = runs.filter(({ written }) => written > step.generate / 2);
  if (!replies.length) throw new Error("every reply ended early");
  const decode_tps = median(replies.map(({ written, ms }) => (1000 * (written - 1)) / (ms - short_first_token_ms)));
  await report({ short_first_token_ms, decode_tps, decode_runs: runs });
}
