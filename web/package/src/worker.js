// The worker that holds one model. `Connection` is its other end.

import { Batch } from "./batch.js";
import init, { Chat, Embedder, Engine, catalogue, catalogueId, checkGpu, inspect, readThrough } from "./bindings.js";
import { WarpweftError, describe } from "./error.js";
import { KeptFiles } from "./kept-files.js";
import { originOf } from "./origin.js";
import { ProgressMeter } from "./progress.js";
import { workAroundQuirks } from "./quirks.js";
import { search } from "./search.js";
import { openFiles } from "./sources.js";

/** @import { EngineOptions } from "./bindings.js" */
/** @import { Access } from "./origin.js" */
/** @import { Source } from "./sources.js" */
/** @import { DeviceOptions, FitOptions, LoadOptions } from "./types.js" */

/** @typedef {{ source: Source, access: Access } & Pick<LoadOptions, "quant" | "keep" | "gpuMemory">} FileOptions */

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
/** @type {Batch} */
let batch;
/** @type {Chat | undefined} */
let chat;
let context = 0;
/** @type {Embedder} */
let embedder;
/** @type {Promise<unknown>} The embedder takes one request at a time, and this settles after the last. */
let embedding = Promise.resolve();

const methods = {
  /** @param {FitOptions} options */
  catalogue: ({ gpuMemory, maxSequences }) => catalogue(gpuMemory, maxSequences),

  /** @param {{ words: string, access: Access }} query */
  search: ({ words, access }) => search(words, access),

  /** @param {FileOptions & FitOptions} options */
  async inspect(options) {
    const ignore = () => {};
    const { files } = await open({ ...options, keep: false }, ignore, ignore);
    return inspect(files, options.gpuMemory, options.maxSequences);
  },

  /**
   * @param {FileOptions} options
   * @param {Call} call
   * @returns {Promise<string>}
   */
  download(options, { emit }) {
    // A load goes on when no copy can be kept. A download has then failed, and its caller ends this worker.
    return new Promise((resolve, reject) => {
      const store = async () => {
        const { files, onLoaded } = await open(options, emit, reject);
        await Chat.load(files);
        await readThrough(files, onLoaded);
        const id = files instanceof KeptFiles && (await files.complete());
        if (id) resolve(id);
      };
      store().catch(reject);
    });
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
   * @param {FileOptions & EngineOptions & Pick<LoadOptions, "text">} options
   * @param {Call} call
   */
  async load({ text = true, ...options }, { emit }) {
    await requestAdapter();
    const { files, onLoaded } = await open(options, emit, (error) => emit({ warning: describe(error) }));
    // First, so that a model that cannot chat is refused before its weights are downloaded.
    if (text) chat = await Chat.load(files);
    const engine = await Engine.load(files, options, onLoaded);
    batch = new Batch(engine);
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
   * @param {FileOptions & EngineOptions} options
   * @param {Call} call
   */
  async loadEmbedder({ quant = "none", ...options }, { emit }) {
    await requestAdapter();
    const onWarning = (/** @type {unknown} */ error) => emit({ warning: describe(error) });
    const { files, onLoaded } = await open({ ...options, isEmbedder: true }, emit, onWarning);
    embedder = await Embedder.load(files, quant, options, onLoaded);
    const copyId = files instanceof KeptFiles ? await files.complete() : null;
    return { ...embedder.summary(), name: files.name, copyId };
  },

  /**
   * @param {{ task: "embed" | "rerank", body: string }} request
   * @param {Call} call
   */
  pool({ task, body }, { isWanted }) {
    const response = embedding.then(() => (isWanted() ? embedder[task](body) : ""));
    embedding = response.catch(() => {});
    return response;
  },

  /**
   * @param {{ body: string, model: string }} request
   * @param {Call} call
   */
  reply: async ({ body, model }, call) => batch.complete(await textSide().prepare(body, model, context), call),

  /** @param {Uint32Array} ids */
  logits: (ids) => batch.alone((engine) => engine.logits(ids)),

  /** @param {string} body */
  countPromptTokens: async (body) => textSide().countPromptTokens(body, context),

  /** @param {string} text */
  countTokens: async (text) => textSide().countTokens(text, context),
};

/**
 * Opens a model's files, and has their download reported.
 * @param {FileOptions & { isEmbedder?: boolean }} options
 * @param {Call["emit"]} emit
 * @param {(error: unknown) => void} onWarning
 */
async function open({ source, access, quant = "none", keep = true, gpuMemory, isEmbedder = false }, emit, onWarning) {
  // A name without an owner may be a short one from the catalogue.
  const id = source.kind === "hub" && !source.name.includes("/") && catalogueId(source.name);
  const meter = new ProgressMeter((progress) => emit({ progress }));
  const files = await openFiles(
    id ? await originOf(id, access.hub) : source,
    { quant, keep, access, gpuMemory, isEmbedder },
    {
      onBytes: (count) => meter.downloaded(count),
      onRateLimit: (seconds) => meter.rateLimited(seconds),
      onSilence: () => meter.silent(),
      onWarning,
    },
  );
  return { files, onLoaded: meter.loaded.bind(meter) };
}

async function requestAdapter() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new WarpweftError("no-webgpu", "this browser offers no WebGPU adapter");
  return adapter;
}

function textSide() {
  if (!chat) throw new WarpweftError("request", "the model was loaded with `text: false`, so it takes only token ids");
  return chat;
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
