// The package's functions. types.d.ts documents them.

import { createCompletion } from "./completions.js";
import { Connection } from "./connection.js";
import { WarpweftError } from "./error.js";
import { originOf } from "./origin.js";

/** @import * as Api from "./types.js" */

export { deleteCopy, listCopies } from "./copies.js";
export { WarpweftError };

/** @type {typeof Api.loadModel} */
export async function loadModel(from, { hub, signal, onProgress, onWarning = console.warn, ...options } = {}) {
  requireSecureContext();
  const source = await originOf(from, hub);
  /** @param {{ progress?: Api.Progress, warning?: Api.WarpweftError }} event */
  const onEvent = ({ progress, warning }) => {
    if (progress) onProgress?.(progress);
    if (warning) onWarning(new WarpweftError(warning.code, warning.message));
  };
  const connection = new Connection();
  const summary = await connection.call("load", { ...options, source }, { signal, onEvent }).catch((error) => {
    connection.close();
    throw error;
  });
  /** @type {(request: Api.ChatRequest, options?: Api.RequestOptions) => Promise<any>} */
  const create = (request, { signal } = {}) => createCompletion(connection, summary.name, request, signal);
  return {
    ...summary,
    chat: { completions: { create } },
    countTokens: (text) => connection.call("countTokens", String(text)),
    logits: async (ids) => connection.call("logits", tokenIds(ids)),
    unload: () => connection.close(),
  };
}

/** @type {typeof Api.inspectModel} */
export async function inspectModel(from, { hub, gpuMemory, signal } = {}) {
  const [source, connection] = [await originOf(from, hub), new Connection()];
  return connection.call("inspect", { source, gpuMemory }, { signal }).finally(() => connection.close());
}

/** @type {typeof Api.catalogue} */
export async function catalogue({ gpuMemory, signal } = {}) {
  const connection = new Connection();
  return connection.call("catalogue", { gpuMemory }, { signal }).finally(() => connection.close());
}

/** @type {typeof Api.checkGpu} */
export async function checkGpu({ signal, onResult, ...options } = {}) {
  requireSecureContext();
  const connection = new Connection();
  return connection.call("check", options, { signal, onEvent: onResult }).finally(() => connection.close());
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
