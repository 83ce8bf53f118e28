// Asks a question, and fills in the answer as the model writes it.

import { describe } from "../package/src/error.js";

/** @import { Answer, Question } from "../package/src/bindings.js" */
/** @import { ChatRequest, Model } from "../package/src/types.js" */
/** @import { Chat } from "./chat.js" */
/** @import { Loader } from "./loader.js" */
/** @import { Settings } from "./store.js" */

/**
 * The request for the reply that would follow `ask` with the same arguments.
 * @param {Chat} chat
 * @param {Question} question
 * @param {string} [insteadOf]
 * @returns {ChatRequest}
 */
export function requestFor({ conversation }, question, insteadOf) {
  const chat_template_kwargs = { enable_thinking: conversation.style().reasons };
  return { messages: conversation.messages(question, insteadOf), chat_template_kwargs };
}

/**
 * Adds a turn, at the end or as a version of `insteadOf`. If a model is loading, the answer waits for it.
 * @param {Chat} chat
 * @param {{ question: Question, insteadOf?: string, sampling: Settings["sampling"] }} asked
 * @param {Loader} loader
 * @param {() => void} onChange
 */
export async function ask(chat, { question, insteadOf, sampling }, loader, onChange) {
  const request = { ...sampling, ...requestFor(chat, question, insteadOf) };
  const turn = chat.edit((conversation) => conversation.ask(question, insteadOf));
  const [{ answer }, stopper] = [chat.turns[chat.turns.length - 1], new AbortController()];
  chat.writing = { turn, answer, stopper };
  try {
    const model = await loader.ready(stopper.signal);
    Object.assign(answer, { model: model.name, context: model.context });
    await write(answer, model, request, { signal: stopper.signal, onChange });
  } catch (error) {
    const { code, message } = describe(error);
    if (stopper.signal.aborted || code === "unloaded") answer.ending = "stopped";
    else answer.ending = code === "too-long" ? "refused" : { failed: `The model could not reply: ${message}` };
    if (!stopper.signal.aborted && (code === "device" || code === "out-of-memory")) loader.abandon(error);
  }
  chat.writing = undefined;
  chat.edit((conversation) => conversation.setAnswer(turn, answer));
}

/**
 * @param {Answer} answer
 * @param {Model} model
 * @param {ChatRequest} request
 * @param {{ signal: AbortSignal, onChange: () => void }} options
 */
async function write(answer, model, request, { signal, onChange }) {
  const stream_options = { continuous_usage_stats: true };
  const chunks = await model.chat.completions.create(
    { ...request, truncation: "auto", stream: true, stream_options },
    { signal },
  );
  /** @type {{ at: number, tokens: number } | undefined} the speed leaves out the reading of the prompt */
  let first;
  for await (const { choices, usage, dropped_messages } of chunks) {
    const [{ delta, finish_reason }] = choices;
    answer.text += delta.content ?? "";
    answer.reasoning += delta.reasoning_content ?? "";
    if (finish_reason) answer.ending = finish_reason === "length" ? "cut_short" : "complete";
    answer.dropped_turns = Math.ceil(dropped_messages / 2);
    answer.prompt_tokens = usage?.prompt_tokens ?? 0;
    answer.cached_tokens = usage?.prompt_tokens_details?.cached_tokens ?? null;
    answer.tokens = usage?.completion_tokens ?? 0;

    const at = performance.now();
    if (answer.tokens > 0) first ??= { at, tokens: answer.tokens };
    if (first && at > first.at) answer.tokens_per_second = (1000 * (answer.tokens - first.tokens)) / (at - first.at);
    onChange();
  }
}
