// Gives the engine's steps the shapes of OpenAI's chat completions.

/** @import { Step } from "./bindings.js" */
/** @import { Connection } from "./connection.js" */
/** @import * as Api from "./types.js" */

/**
 * @param {Connection} connection
 * @param {string} modelName
 * @param {Api.ChatRequest & { stream?: boolean }} request
 * @param {AbortSignal} [signal]
 */
export async function createCompletion(connection, modelName, request, signal) {
  const { stream, stream_options, seed, ...rest } = request ?? {};
  delete rest.model;
  const steps = stepsOf(connection, { ...rest, seed: seed ?? crypto.getRandomValues(new Uint32Array(1))[0] }, signal);
  // The first step only says that the request was accepted, so a bad one is refused here, not in the stream.
  const first = /** @type {Step} */ ((await steps.next()).value);
  /** @type {Api.Envelope} */
  const envelope = {
    id: `chatcmpl-${crypto.randomUUID()}`,
    created: Math.floor(Date.now() / 1000),
    model: modelName,
    dropped_messages: first.droppedMessages,
  };
  return stream ? chunks(envelope, first, steps, stream_options ?? {}) : whole(envelope, first, steps);
}

/**
 * Leaving it early ends the reply.
 * @param {Connection} connection
 * @param {object} request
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
 * @param {Api.Envelope} envelope
 * @param {Step} first
 * @param {AsyncGenerator<Step, void>} steps
 * @param {NonNullable<Api.ChatRequest["stream_options"]>} options
 * @returns {AsyncGenerator<Api.ChatChunk>}
 */
async function* chunks(envelope, first, steps, { include_usage, continuous_usage_stats }) {
  const [object, message] = [/** @type {const} */ ("chat.completion.chunk"), emptyMessage()];
  let latest = first;
  /** @type {(delta: Api.Delta, finish_reason: Api.FinishReason | null) => Api.ChatChunk} */
  const chunk = (delta, finish_reason) => {
    const usage = continuous_usage_stats && { usage: usageOf(latest) };
    return { ...envelope, object, choices: [{ index: 0, delta, finish_reason }], ...usage };
  };
  try {
    yield chunk({ role: "assistant", content: "" }, null);
    for await (latest of steps) {
      for (const piece of latest.pieces) yield chunk(append(message, piece), null);
      if (latest.finishReason) yield chunk({}, latest.finishReason);
    }
    if (include_usage) yield { ...envelope, object, choices: [], usage: usageOf(latest) };
  } finally {
    await steps.return();
  }
}

/**
 * @param {Api.Envelope} envelope
 * @param {Step} first
 * @param {AsyncGenerator<Step, void>} steps
 * @returns {Promise<Api.ChatCompletion>}
 */
async function whole(envelope, first, steps) {
  const message = emptyMessage();
  let latest = first;
  for await (latest of steps) {
    for (const piece of latest.pieces) append(message, piece);
  }
  if (message.tool_calls) message.content ||= null;
  const finish_reason = /** @type {Api.FinishReason} */ (latest.finishReason);
  const usage = usageOf(latest);
  return { ...envelope, object: "chat.completion", choices: [{ index: 0, message, finish_reason }], usage };
}

/** @returns {Api.AssistantMessage} */
const emptyMessage = () => ({ role: "assistant", content: "" });

/**
 * @param {Api.AssistantMessage} message
 * @param {Step["pieces"][number]} piece
 * @returns {Api.Delta} what it added
 */
function append(message, { kind, text }) {
  if (kind === "text" || kind === "reasoning") {
    const key = kind === "text" ? "content" : "reasoning_content";
    message[key] = (message[key] ?? "") + text;
    return { [key]: text };
  }
  const calls = (message.tool_calls ??= []);
  if (kind === "call") {
    /** @type {Api.ToolCall} */
    const call = { id: `call_${crypto.randomUUID()}`, type: "function", function: { name: text, arguments: "" } };
    calls.push(structuredClone(call));
    return { tool_calls: [{ index: calls.length - 1, ...call }] };
  }
  calls[calls.length - 1].function.arguments += text;
  return { tool_calls: [{ index: calls.length - 1, function: { arguments: text } }] };
}

/**
 * @param {Step} step
 * @returns {Api.Usage}
 */
function usageOf({ promptTokens, replyTokens, cachedTokens }) {
  const details = cachedTokens !== null && { prompt_tokens_details: { cached_tokens: cachedTokens } };
  const total_tokens = promptTokens + replyTokens;
  return { prompt_tokens: promptTokens, completion_tokens: replyTokens, total_tokens, ...details };
}
