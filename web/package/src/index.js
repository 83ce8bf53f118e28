// The package's functions. types.d.ts documents them.

import { bodyOf, createCompletion } from "./completions.js";
import { Connection } from "./connection.js";
import { WarpweftError } from "./error.js";
import { accessOf, originOf } from "./origin.js";

/** @import * as Api from "./types.js" */

export { deleteCopy, listCopies } from "./copies.js";
export { WarpweftError };

/** @type {typeof Api.loadModel} */
export async function loadModel(from, options = {}) {
  const { connection, summary } = await start("load", from, options);
  /** @type {(request: Api.ChatRequest, options?: Api.RequestOptions) => Promise<any>} */
  const create = (request, { signal } = {}) => createCompletion(connection, summary.name, request, signal);
  return {
    ...summary,
    chat: { completions: { create } },
    countTokens: async (input) => {
      if (typeof input !== "object") return connection.call("countTokens", String(input));
      return connection.call("countPromptTokens", bodyOf(input));
    },
    logits: async (ids) => connection.call("logits", tokenIds(ids)),
    unload: () => connection.close(),
  };
}

/** @type {typeof Api.loadEmbedder} */
export async function loadEmbedder(from, options = {}) {
  const { connection, summary } = await start("loadEmbedder", from, options);
  /** @type {(task: "embed" | "rerank") => (request: object, options?: Api.RequestOptions) => Promise<any>} */
  const caller = (task) => async (request, options) => {
    const body = JSON.stringify(request ?? {});
    return JSON.parse(await connection.call("pool", { task, body }, { signal: options?.signal }));
  };
  return {
    ...summary,
    embeddings: { create: caller("embed") },
    rerank: caller("rerank"),
    unload: () => connection.close(),
  };
}

/** @type {typeof Api.downloadModel} */
export async function downloadModel(from, { hub, token, quant, signal, onProgress } = {}) {
  const input = { source: await originOf(from, hub), access: accessOf(hub, token), quant };
  return callOnce("download", input, { signal, onEvent: ({ progress }) => onProgress?.(progress) });
}

/** @type {typeof Api.inspectModel} */
export async function inspectModel(from, { hub, token, gpuMemory, maxSequences, signal } = {}) {
  const input = { source: await originOf(from, hub), access: accessOf(hub, token), gpuMemory, maxSequences };
  return callOnce("inspect", input, { signal });
}

/** @type {typeof Api.catalogue} */
export async function catalogue({ gpuMemory, maxSequences, signal } = {}) {
  return callOnce("catalogue", { gpuMemory, maxSequences }, { signal });
}

/** @type {typeof Api.searchModels} */
export async function searchModels(words, { hub, token, signal } = {}) {
  return callOnce("search", { words: String(words), access: accessOf(hub, token) }, { signal });
}

/** @type {typeof Api.checkGpu} */
export async function checkGpu({ signal, onResult, ...options } = {}) {
  requireSecureContext();
  return callOnce("check", options, { signal, onEvent: onResult });
}

/**
 * Starts a worker, and has it load a model.
 * @template {"load" | "loadEmbedder"} Method
 * @param {Method} method
 * @param {Api.ModelSource} from
 * @param {Api.LoadOptions} options
 */
async function start(method, from, { hub, token, signal, onProgress, onWarning = console.warn, ...options }) {
  requireSecureContext();
  const input = { ...options, source: await originOf(from, hub), access: accessOf(hub, token) };
  /** @param {{ progress?: Api.Progress, warning?: Api.WarpweftError }} event */
  const onEvent = ({ progress, warning }) => {
    if (progress) onProgress?.(progress);
    if (warning) onWarning(new WarpweftError(warning.code, warning.message));
  };
  const connection = new Connection();
  const summary = await connection.call(method, input, { signal, onEvent }).catch((error) => {
    connection.close();
    throw error;
  });
  return { connection, summary };
}

/**
 * Calls a worker that ends with its answer.
 * @type {Connection["call"]}
 */
function callOnce(method, input, options) {
  const connection = new Connection();
  return connection.call(method, input, options).finally(() => connection.close());
}

function requireSecureContext() {
  if (!isSecureContext) throw new WarpweftError("no-webgpu", "WebGPU needs a page from HTTPS or from localhost");
}

/** @param {number[]} ids */
function tokenIds(ids) {
  const converted = Uint32Array.from(ids);
  const wrong = converted.findIndex((id, index) => id !== ids[index]);
  if (wrong >= 0) throw new WarpweftError("request", `${ids[wrong]} is not a token id`);
  return converted;
}
