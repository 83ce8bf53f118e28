/** @import { ChatRequest, Model } from "../package/src/types.js" */
/** @import { Reply } from "./conversation.js" */

/**
 * Fills in `reply` as the model writes it.
 * @param {Reply} reply
 * @param {Model} model
 * @param {ChatRequest} request
 * @param {{ signal: AbortSignal, onChange: () => void }} options
 */
export async function writeReply(reply, model, request, { signal, onChange }) {
  const stream_options = { continuous_usage_stats: true };
  const chunks = await model.chat.completions.create(
    { ...request, truncation: "auto", stream: true, stream_options },
    { signal },
  );
  /** @type {{ at: number, tokens: number } | undefined} the speed leaves out the reading of the prompt */
  let first;
  for await (const { choices, usage, dropped_messages } of chunks) {
    const [{ delta, finish_reason }] = choices;
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    reply.ending = finish_reason;
    reply.dropped = dropped_messages;
    reply.promptTokens = usage?.prompt_tokens ?? 0;
    reply.cachedTokens = usage?.prompt_tokens_details?.cached_tokens ?? 0;
    reply.tokens = usage?.completion_tokens ?? 0;

    const at = performance.now();
    if (reply.tokens > 0) first ??= { at, tokens: reply.tokens };
    if (first && at > first.at) reply.tokensPerSecond = (1000 * (reply.tokens - first.tokens)) / (at - first.at);
    onChange();
  }
}
