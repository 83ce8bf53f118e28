// Passes a chat request to the worker, and its completion or chunks back.

import { WarpweftError, describe } from "./error.js";

/** @import { Step } from "./bindings.js" */
/** @import { Connection } from "./connection.js" */
/** @import * as Api from "./types.js" */

/**
 * @param {Connection} connection
 * @param {string} model the name that the response gives
 * @param {Api.ChatRequest & { stream?: boolean }} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<AsyncGenerator<Api.ChatChunk> | Api.ChatCompletion>}
 */
export async function createCompletion(connection, model, request, signal) {
  const steps = stepsOf(connection, { body: bodyOf(request), model }, signal);
  // The first step says that the request was accepted, so a bad one is refused here, and not in the stream.
  const first = /** @type {Step} */ ((await steps.next()).value);
  if (request.stream) return chunks(first, steps);
  let last = first;
  for await (const step of steps) last = step;
  return bodiesOf(last)[0];
}

/**
 * WebLLM's programs give `response_format.schema` as the text of a schema.
 * @param {Api.ChatRequest} request
 */
export function bodyOf(request) {
  const format = request?.response_format;
  if (format?.type !== "json_object" || typeof format.schema !== "string") return JSON.stringify(request ?? {});
  try {
    return JSON.stringify({ ...request, response_format: { ...format, schema: JSON.parse(format.schema) } });
  } catch (error) {
    throw new WarpweftError("request", `\`response_format.schema\` is not JSON: ${describe(error).message}`);
  }
}

/**
 * Leaving it early ends the reply.
 * @param {Connection} connection
 * @param {{ body: string, model: string }} request
 * @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<Step, void>}
 */
async function* stepsOf(connection, request, signal) {
  const leaving = new AbortController();
  /** @type {Step[]} */
  const arrived = [];
  let [isOver, wake] = [false, () => {}];
  const onEvent = (/** @type {Step} */ step) => {
    arrived.push(step);
    wake();
  };
  const either = AbortSignal.any([leaving.signal, ...(signal ? [signal] : [])]);
  const outcome = connection.call("reply", request, { signal: either, onEvent });
  const end = () => {
    isOver = true;
    wake();
  };
  outcome.then(end, end);
  try {
    while (arrived.length > 0 || !isOver) {
      signal?.throwIfAborted();
      const step = arrived.shift();
      if (step) yield step;
      else await new Promise((resolve) => (wake = () => resolve(null)));
    }
    await outcome;
  } finally {
    leaving.abort();
  }
}

/**
 * @param {Step} first
 * @param {AsyncGenerator<Step, void>} steps
 * @returns {AsyncGenerator<Api.ChatChunk>}
 */
async function* chunks(first, steps) {
  try {
    yield* bodiesOf(first);
    for await (const step of steps) yield* bodiesOf(step);
  } finally {
    await steps.return();
  }
}

/** @param {Step} step */
function bodiesOf({ bodies, droppedMessages }) {
  return bodies.map((json) => ({ ...JSON.parse(json), dropped_messages: droppedMessages }));
}
