// The worker that holds one model. `Connection` is its other end.

import init, { Chat, Engine, catalogue, checkGpu, inspect } from "./bindings.js";
import { WarpweftError, describe } from "./error.js";
import { KeptFiles } from "./kept-files.js";
import { ProgressMeter } from "./progress.js";
import { workAroundQuirks } from "./quirks.js";
import { openFiles } from "./sources.js";

/** @import { EngineOptions, Step } from "./bindings.js" */
/** @import { Source } from "./sources.js" */
/** @import { DeviceOptions, LoadOptions } from "./types.js" */

/**
 * @typedef {object} Call
 * @property {(event: unknown) => void} emit
 * @property {() => boolean} isWanted false once the caller has given up
 */

/** @typedef {typeof methods} Methods */

workAroundQuirks();
const wasm = init().catch((error) => {
  throw new WarpweftError("download", `cannot start the engine's WebAssembly: ${describe(error).message}`);
});
/** @type {Engine} */
let engine;
/** @type {Chat | undefined} */
let chat;
let context = 0;
/** @type {Promise<unknown>} */
let lastTurn = Promise.resolve();

const methods = {
  /** @param {{ gpuMemory?: number }} options */
  catalogue: ({ gpuMemory }) => catalogue(gpuMemory),

  /** @param {{ source: Source, gpuMemory?: number }} options */
  async inspect({ source, gpuMemory }) {
    const listeners = { onBytes() {}, onRateLimit() {}, onWarning() {} };
    return inspect(await openFiles(source, { quant: "none", keep: false, gpuMemory }, listeners), gpuMemory);
  },

  /**
   * @param {DeviceOptions} options
   * @param {Call} call
   */
  async check(options, { emit }) {
    // wgpu does not pass these on, and they are all that most browsers say of the GPU.
    const { vendor, architecture } = (await requestAdapter()).info;
    const gpu = `${vendor} ${architecture}`.trim();
    return checkGpu(options, gpu ? `${navigator.userAgent}, with ${gpu}` : navigator.userAgent, emit);
  },

  /**
   * @param {{ source: Source } & EngineOptions & Pick<LoadOptions, "quant" | "keep" | "text">} options
   * @param {Call} call
   */
  async load({ source, quant = "none", keep = true, text = true, ...options }, { emit }) {
    await requestAdapter();
    const meter = new ProgressMeter((progress) => emit({ progress }));
    const onBytes = (/** @type {number} */ count) => meter.downloaded(count);
    const onRateLimit = (/** @type {number} */ seconds) => meter.rateLimited(seconds);
    const onWarning = (/** @type {unknown} */ error) => emit({ warning: describe(error) });
    const files = await openFiles(
      source,
      { quant, keep, gpuMemory: options.gpuMemory },
      { onBytes, onRateLimit, onWarning },
    );
    // First, so that a model that cannot chat is refused before its weights are downloaded.
    if (text) chat = await Chat.load(files);
    engine = await Engine.load(files, options, (done, total) => meter.loaded(done, total));
    const summary = engine.summary();
    context = summary.context;
    return {
      ...summary,
      name: files.name,
      sampling: chat?.defaults() ?? {},
      copyId: files instanceof KeptFiles ? await files.complete() : null,
      wasmBytes: (await wasm).memory.buffer.byteLength,
    };
  },

  /**
   * @param {{ body: string, model: string }} request
   * @param {Call} call
   */
  reply({ body, model }, { emit, isWanted }) {
    const listener = (/** @type {string[]} */ bodies, /** @type {number} */ droppedMessages) => {
      emit(/** @satisfies {Step} */ ({ bodies, droppedMessages }));
      return isWanted();
    };
    return inTurn(() => textSide().reply(engine, body, model, listener));
  },

  /** @param {Uint32Array} ids */
  logits: (ids) => inTurn(() => engine.logits(ids)),

  /** @param {string} text */
  countTokens: async (text) => textSide().countTokens(text, context),
};

async function requestAdapter() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new WarpweftError("no-webgpu", "this browser offers no WebGPU adapter");
  return adapter;
}

function textSide() {
  if (!chat) throw new WarpweftError("request", "the model was loaded with `text: false`, so it takes only token ids");
  return chat;
}

/**
 * Runs `work` once all earlier work on the engine has ended.
 * @template T
 * @param {() => Promise<T>} work
 */
function inTurn(work) {
  const turn = lastTurn.then(work, work);
  lastTurn = turn;
  return turn;
}

/** @type {Set<number>} */
const wanted = new Set();

/** @param {MessageEvent<{ id: number, method?: keyof Methods, input: never }>} message */
self.onmessage = async ({ data: { id, method, input } }) => {
  // A message with no method takes a call back.
  if (!method) return void wanted.delete(id);
  wanted.add(id);
  try {
    await wasm;
    const call = { emit: (/** @type {unknown} */ event) => postMessage({ id, event }), isWanted: () => wanted.has(id) };
    postMessage({ id, result: await methods[method](input, call) });
  } catch (error) {
    postMessage({ id, error: describe(error) });
  } finally {
    wanted.delete(id);
  }
};
