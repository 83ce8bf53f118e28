// Conversations and settings in browser storage. A record that cannot be read is reported, and left as it is.

import { Database, answer, entries, problemWith } from "../package/src/database.js";
import { WarpweftError } from "../package/src/error.js";
import { isConversation, newConversation } from "./conversation.js";

/** @import { Quant, Sampling } from "../package/src/types.js" */
/** @import { Conversation } from "./conversation.js" */

/**
 * @typedef {object} Settings
 * @property {string} system the prompt of new conversations
 * @property {Sampling & { max_tokens?: number }} sampling where it is not to be the model's own
 * @property {string} theme
 * @property {string} hub a mirror, or empty
 * @property {number} gpuMemory in bytes
 * @property {{ id: string, name: string, quant: Quant, context: number } | null} lastModel a copy to load at the start
 */

const VERSION = 1;
const SETTINGS_KEY = "settings";
const database = new Database("warpweft-chat", ["conversations", "settings"]);

/** @returns {Settings} */
export function defaultSettings() {
  return { system: "", sampling: {}, theme: "system", hub: "", gpuMemory: 4e9, lastModel: null };
}

/** @returns {Promise<{ conversations: Conversation[], problems: string[] }>} */
export async function loadConversations() {
  const records = await database.transact("readonly", entries);
  const problems = records.map(([, record]) => problemWith(record, VERSION, isConversation));
  const conversations = records.flatMap(([, record], index) => (problems[index] ? [] : [record]));
  return {
    conversations: /** @type {Conversation[]} */ (conversations),
    problems: problems.filter((it) => it !== null),
  };
}

/**
 * Without a reply that is still being written. If another tab has saved the conversation meanwhile, this one gets a
 * new id, so that both are kept.
 * @param {Conversation} conversation
 */
export function saveConversation(conversation) {
  const messages = conversation.messages.filter((message) => message.role === "user" || message.ending);
  return database.transact("readwrite", async (conversations) => {
    const stored = await answer(conversations.get(conversation.id));
    const isOurs = stored === undefined || (stored?.version === VERSION && stored.savedAt === conversation.savedAt);
    if (!isOurs) conversation.id = newConversation("").id;
    const [before, savedAt] = [conversation.savedAt, Math.max(Date.now(), conversation.savedAt + 1)];
    conversations.transaction.addEventListener("abort", () => (conversation.savedAt = before));
    conversation.savedAt = savedAt;
    conversations.put({ ...conversation, messages, version: VERSION }, conversation.id);
  });
}

/** @param {Conversation} conversation */
export function deleteConversation({ id }) {
  return database.transact("readwrite", (conversations) => void conversations.delete(id));
}

export function loadSettings() {
  return database.transact("readonly", (_, store) => soundSettings(store));
}

/** @param {Partial<Settings>} changes */
export function saveSettings(changes) {
  return database.transact("readwrite", async (_, store) => {
    store.put({ ...(await soundSettings(store)), ...changes, version: VERSION }, SETTINGS_KEY);
  });
}

/**
 * @param {IDBObjectStore} store
 * @returns {Promise<Settings>}
 */
async function soundSettings(store) {
  const record = await answer(store.get(SETTINGS_KEY));
  if (record === undefined) return defaultSettings();
  const problem = problemWith(record, VERSION, ({ system, sampling, theme, hub, gpuMemory, lastModel }) => {
    const texts = [system, theme, hub, ...(lastModel ? [lastModel.id, lastModel.name] : [])];
    return texts.every((text) => typeof text === "string") && sampling && gpuMemory > 0;
  });
  if (problem) throw new WarpweftError("storage", `the record of the settings ${problem}, and is left as it is`);
  return record;
}
