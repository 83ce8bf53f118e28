// All conversations, kept in step with browser storage and with the other tabs.

import { Conversation } from "../package/src/bindings.js";
import { describe } from "../package/src/error.js";
import { Chat } from "./chat.js";
import { saveFile } from "./dom.js";
import { notify } from "./notices.js";
import { loadConversation, loadConversations, saveConversation } from "./store.js";
import { onNewsOf, tellOtherTabs } from "./tabs.js";
import { bytes } from "./wording.js";

/** A change is saved after so long, and a reply that is being written this often. */
const SAVE_MS = 500;
/** Another tab that has saved nothing for so long is no longer writing. */
const SILENCE_MS = 5000;
const LARGEST_IMPORT_BYTES = 200e6;
/** These keys of `sessionStorage` carry the tab's state over a reload. */
const [OPEN_KEY, UNSAVED_KEY] = ["warpweft-open", "warpweft-unsaved"];

export class History {
  /** @type {Chat} */
  current;
  /** @type {Map<string, Chat>} */
  #chats = new Map();
  /** @type {Map<Chat, number>} Each has the number of its last edit, until that is stored. */
  #unsaved = new Map();
  #edits = 0;
  #timer = 0;
  /** @type {Map<Chat, number>} */
  #silenceTimers = new Map();
  #onChange;

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange;
    this.current = this.create("");
  }

  /** The latest comes first. */
  get listed() {
    const chats = [...this.#chats.values()].filter(({ summary }) => !summary.isBlank);
    return chats.sort((a, b) => b.summary.updated - a.summary.updated);
  }

  /** @returns {Promise<Chat | undefined>} the one to open: this tab's before a reload, or else the latest */
  async restore() {
    onNewsOf("conversation", (news) => this.#hear(news).catch((error) => this.#reportUnread(error)));
    addEventListener("pagehide", () => this.#leave());
    document.addEventListener("visibilitychange", () => this.save());
    try {
      for (const it of await loadConversations()) {
        if (it instanceof Conversation) this.#takeIn(it);
        else this.#reportUnread(it);
      }
      for (const json of JSON.parse(sessionStorage.getItem(UNSAVED_KEY) ?? "[]")) {
        this.#edited(this.#takeIn(Conversation.fromJson(json)));
      }
      sessionStorage.removeItem(UNSAVED_KEY);
      const open = sessionStorage.getItem(OPEN_KEY);
      return open ? this.#chats.get(open) : this.listed[0];
    } catch (error) {
      notify("The conversations could not be read.", error);
    }
  }

  /** @param {string} system */
  create(system) {
    return this.#takeIn(new Conversation({ system_prompt: system }));
  }

  /**
   * Opens a conversation that this page or the desktop app has exported.
   * @param {File} file
   */
  async import(file) {
    try {
      if (file.size > LARGEST_IMPORT_BYTES) throw new Error(`is larger than ${bytes(LARGEST_IMPORT_BYTES)}`);
      const chat = this.#takeIn(Conversation.fromJson(await file.text()), "restore");
      this.#edited(chat);
      return chat;
    } catch (error) {
      notify(`${file.name} was not imported.`, `it ${describe(error).message}`);
    }
  }

  /**
   * @param {Chat} chat
   * @param {"md" | "json"} extension
   */
  export(chat, extension) {
    chat.catchUp();
    const name = `${chat.summary.title}.${extension}`;
    if (extension === "md") saveFile(name, "text/markdown", chat.conversation.toMarkdown());
    else saveFile(name, "application/json", chat.conversation.toJson());
  }

  /** Stores what has changed, now. */
  async save() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    await Promise.all([...this.#unsaved].map(([chat, edit]) => this.#saveOne(chat, edit)));
  }

  /**
   * @param {Chat} chat
   * @param {number} edit
   */
  async #saveOne(chat, edit) {
    try {
      chat.catchUp();
      await saveConversation(chat.conversation);
      tellOtherTabs("conversation", { id: chat.summary.id, writing: chat.writing?.turn });
      if (chat.writing) this.#edited(chat);
      if (this.#unsaved.get(chat) === edit) this.#unsaved.delete(chat);
    } catch (error) {
      notify("The conversation is not saved.", error, { label: "Export it", run: () => this.export(chat, "json") });
    }
    chat.refresh();
    this.#onChange();
  }

  /** @param {Chat} chat */
  #edited(chat) {
    this.#unsaved.set(chat, ++this.#edits);
    this.#timer ||= window.setTimeout(() => this.save(), SAVE_MS);
    this.#onChange();
  }

  /**
   * @param {Conversation} conversation is not to be used afterwards
   * @param {"merge" | "restore"} join
   */
  #takeIn(conversation, join = "merge") {
    const { id } = conversation.summary();
    const chat = this.#chats.get(id) ?? new Chat(conversation, (edited) => this.#edited(edited));
    if (chat.conversation !== conversation) {
      chat.conversation[join](conversation);
      conversation.free();
      chat.refresh();
    }
    this.#chats.set(id, chat);
    return chat;
  }

  /** @param {{ id: string, writing?: string }} news */
  async #hear({ id, writing }) {
    const stored = await loadConversation(id);
    if (!stored) return;
    const chat = this.#takeIn(stored);
    const setWriting = (/** @type {string | undefined} */ turn) => {
      chat.writtenElsewhere = turn;
      this.#onChange();
    };
    setWriting(writing);
    clearTimeout(this.#silenceTimers.get(chat));
    this.#silenceTimers.set(chat, window.setTimeout(setWriting, SILENCE_MS, undefined));
  }

  /** A page that is being left may not get to finish a transaction, but `sessionStorage` is written at once. */
  #leave() {
    this.save();
    sessionStorage.setItem(OPEN_KEY, this.current.summary.id);
    const unsaved = [...this.#unsaved.keys()].map((chat) => chat.conversation.toJson());
    sessionStorage.setItem(UNSAVED_KEY, JSON.stringify(unsaved));
  }

  /** @param {unknown} error */
  #reportUnread(error) {
    notify("A conversation cannot be shown.", error);
  }
}
