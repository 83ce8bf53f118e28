// Conversations and settings in browser storage. A record that cannot be read is reported, and left as it is.

import { Conversation } from "../package/src/bindings.js";
import { Database, answer, entries, problemWith } from "../package/src/database.js";
import { WarpweftError, describe } from "../package/src/error.js";

/** @import { Quant, Sampling } from "../package/src/types.js" */

/**
 * @typedef {object} Settings
 * @property {string} system the prompt of new conversations
 * @property {Sampling & { max_tokens?: number }} sampling where it is not to be the model's own
 * @property {string} theme
 * @property {string} hub a mirror, or empty
 * @property {string} token for the hub, or empty
 * @property {number} gpuMemory in bytes
 * @property {Record<string, number>} contexts what each model was last loaded with, by its name
 * @property {{ id: string, name: string, quant: Quant, context: number } | null} lastModel a copy to load at the start
 */

const SETTINGS_VERSION = 1;
const SETTINGS_KEY = "settings";
const database = new Database("warpweft-chat", ["conversations", "settings"]);

/** @returns {Settings} */
export function defaultSettings() {
  return {
    system: "",
    sampling: {},
    theme: "system",
    hub: "",
    token: "",
    gpuMemory: 4e9,
    contexts: {},
    lastModel: null,
  };
}

/**
 * Changes only these settings, and only these keys of `sampling` and `contexts`. An undefined key is removed.
 * @param {Settings} settings
 * @param {Partial<Settings>} changes
 * @returns {Settings}
 */
export function withChanges(settings, changes) {
  const sampling = Object.entries({ ...settings.sampling, ...changes.sampling }).filter(([, it]) => it !== undefined);
  const contexts = { ...settings.contexts, ...changes.contexts };
  return { ...settings, ...changes, sampling: Object.fromEntries(sampling), contexts };
}

/** @returns {Promise<(Conversation | WarpweftError)[]>} */
export async function loadConversations() {
  return (await database.transact("readonly", entries)).map(([, record]) => {
    try {
      return conversationOf(record);
    } catch (error) {
      return /** @type {WarpweftError} */ (error);
    }
  });
}

/** @param {string} id */
export async function loadConversation(id) {
  const record = await database.transact("readonly", (conversations) => answer(conversations.get(id)));
  return record === undefined ? undefined : conversationOf(record);
}

/**
 * Merges what is stored into `conversation` and writes that, in one transaction, so no tab overwrites another's turns.
 * @param {Conversation} conversation
 */
export function saveConversation(conversation) {
  const { id } = conversation.summary();
  return database.transact("readwrite", async (conversations) => {
    const record = await answer(conversations.get(id));
    if (record !== undefined) {
      const stored = conversationOf(record);
      conversation.merge(stored);
      stored.free();
    } else if (conversation.summary().isBlank) {
      return;
    }
    conversations.put(JSON.parse(conversation.toJson()), id);
  });
}

/** @param {unknown} record of any version */
function conversationOf(record) {
  try {
    // Version 1 could hold half of a surrogate pair, which Rust's strings cannot.
    return Conversation.fromJson(JSON.stringify(record, (_, it) => (typeof it === "string" ? it.toWellFormed() : it)));
  } catch (error) {
    throw new WarpweftError("storage", `its record ${describe(error).message}. It is left as it is`);
  }
}

export function loadSettings() {
  return database.transact("readonly", (_, store) => soundSettings(store));
}

/** @param {Partial<Settings>} changes */
export function saveSettings(changes) {
  return database.transact("readwrite", async (_, store) => {
    store.put({ ...withChanges(await soundSettings(store), changes), version: SETTINGS_VERSION }, SETTINGS_KEY);
  });
}

/**
 * @param {IDBObjectStore} store
 * @returns {Promise<Settings>}
 */
async function soundSettings(store) {
  const record = await answer(store.get(SETTINGS_KEY));
  if (record === undefined) return defaultSettings();
  const problem = problemWith(record, SETTINGS_VERSION, ({ system, sampling, theme, hub, gpuMemory, lastModel }) => {
    const texts = [system, theme, hub, ...(lastModel ? [lastModel.id, lastModel.name] : [])];
    return texts.every((text) => typeof text === "string") && sampling && gpuMemory > 0;
  });
  if (problem) throw new WarpweftError("storage", `the record of the settings ${problem}, and is left as it is`);
  return { ...defaultSettings(), ...record };
}
