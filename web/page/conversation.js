// What a conversation is, how the model sees it, and how it is exported.

/** @import { ChatMessage, FinishReason } from "../package/src/types.js" */

/** @typedef {{ name: string, text: string, tokens: number }} Attachment */
/** @typedef {{ role: "user", content: string, files: Attachment[] }} Question */

/**
 * @typedef {object} Reply
 * @property {"assistant"} role
 * @property {string} content
 * @property {string} reasoning
 * @property {string} model
 * @property {FinishReason | "stopped" | "failed" | null} ending null while it is being written
 * @property {number} dropped how many of the oldest messages the model did not see
 * @property {number} promptTokens
 * @property {number} cachedTokens those of the prompt that were not read again
 * @property {number} tokens
 * @property {number} tokensPerSecond 0 until it is known
 */

/** @typedef {Question | Reply} Message */

/**
 * @typedef {object} Conversation
 * @property {string} id
 * @property {number} savedAt in milliseconds since 1970; 0 until it is saved
 * @property {string} system
 * @property {Message[]} messages
 */

const LONGEST_TITLE = 80;

/**
 * @param {string} system
 * @param {Message[]} messages
 * @returns {Conversation}
 */
export function newConversation(system, messages = []) {
  // `crypto.randomUUID` is missing on a page from plain HTTP, which still has to say so.
  return { id: crypto.getRandomValues(new BigUint64Array(1))[0].toString(36), savedAt: 0, system, messages };
}

/**
 * @param {string} model
 * @returns {Reply}
 */
export function newReply(model) {
  const counts = { dropped: 0, promptTokens: 0, cachedTokens: 0, tokens: 0, tokensPerSecond: 0 };
  return { role: "assistant", content: "", reasoning: "", model, ending: null, ...counts };
}

/** @param {any} record */
export function isConversation({ id, savedAt, system, messages }) {
  const like = (/** @type {object} */ model, /** @type {any} */ value) => {
    return Object.entries(model).every(([key, example]) => example === null || typeof value?.[key] === typeof example);
  };
  const isFile = (/** @type {unknown} */ file) => like({ name: "", text: "", tokens: 0 }, file);
  const isMessage = (/** @type {any} */ message) => {
    if (message?.role === "assistant") return like(newReply(""), message);
    const hasFiles = Array.isArray(message?.files) && message.files.every(isFile);
    return hasFiles && message.role === "user" && typeof message.content === "string";
  };
  const hasMessages = Array.isArray(messages) && messages.every(isMessage);
  return hasMessages && like({ id: "", savedAt: 0, system: "" }, { id, savedAt, system });
}

/** @param {Conversation} conversation */
export function titleOf({ messages: [first] }) {
  const text = first?.content.trim() || (first?.role === "user" && first.files[0]?.name) || "New chat";
  return [...text.slice(0, 2 * LONGEST_TITLE).replace(/\s+/g, " ")].slice(0, LONGEST_TITLE).join("");
}

/**
 * @param {Conversation} conversation
 * @returns {ChatMessage[]}
 */
export function promptOf({ system, messages }) {
  /** @type {ChatMessage[]} */
  const turns = messages.map((message) => {
    if (message.role === "user") return { role: "user", content: withFiles(message) };
    return { role: "assistant", content: message.content, reasoning_content: message.reasoning || undefined };
  });
  return system.trim() ? [{ role: "system", content: system }, ...turns] : turns;
}

/** @param {Conversation} conversation */
export function markdownOf(conversation) {
  const sections = conversation.messages.map((message) => {
    if (message.role === "user") return `## You\n\n${withFiles(message)}`;
    const reasoning = message.reasoning && `${message.reasoning.replace(/^/gm, "> ")}\n\n`;
    return `## ${message.model}\n\n${reasoning}${message.content}`;
  });
  const system = conversation.system.trim() ? [`## System prompt\n\n${conversation.system}`] : [];
  return `${[`# ${titleOf(conversation)}`, ...system, ...sections].join("\n\n")}\n`;
}

/**
 * Files come first, so that the cache still holds them when the question is edited.
 * @param {Question} question
 */
function withFiles({ files, content }) {
  const quoted = files.map(({ name, text }) => {
    const longestRun = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
    const fence = "`".repeat(longestRun + 1);
    return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...quoted, content].filter(Boolean).join("\n\n");
}
