// The list of conversations.

import { element, find, iconButton, updateChildren } from "./dom.js";
import { cancelOnEscape } from "./input.js";

/** @import { Chat } from "./chat.js" */

export class Sidebar {
  #actions;
  /** @type {WeakMap<Chat, { node: HTMLElement, link: HTMLElement }>} */
  #rows = new WeakMap();

  /** @param {Record<"open" | "remove", (chat: Chat) => void>} actions */
  constructor(actions) {
    this.#actions = actions;
  }

  /**
   * @param {Chat[]} chats
   * @param {Chat} current
   */
  show(chats, current) {
    const nodes = chats.map((chat) => {
      const { node, link } = this.#rows.get(chat) ?? this.#newRow(chat);
      if (link.title !== chat.summary.title) link.title = link.textContent = chat.summary.title;
      link.ariaCurrent = String(chat === current);
      link.classList.toggle("working", chat.writing !== undefined);
      return node;
    });
    updateChildren(find("#conversations"), nodes);
  }

  /** @param {Chat} chat */
  #newRow(chat) {
    const link = element("button", { dir: "auto", onclick: () => this.#actions.open(chat) });
    const remove = () => confirm(`Delete “${chat.summary.title}”?`) && this.#actions.remove(chat);
    const node = element(
      "div",
      {},
      link,
      iconButton("edit", "Rename this conversation", () => rename(chat, link)),
      iconButton("trash", "Delete this conversation", remove),
    );
    this.#rows.set(chat, { node, link });
    return { node, link };
  }
}

/**
 * Puts a field in the place of `link`. Leaving it keeps the new title, and Escape the old one.
 * @param {Chat} chat
 * @param {HTMLElement} link
 */
function rename(chat, link) {
  const field = element("input", { value: chat.summary.title, dir: "auto", ariaLabel: "Title" });
  const finish = () => {
    field.onblur = null;
    if (field.value.trim()) chat.edit((conversation) => conversation.rename(field.value));
    field.replaceWith(link);
  };
  const finishByKey = () => {
    finish();
    link.focus();
  };
  field.onblur = finish;
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    finishByKey();
  };
  cancelOnEscape(field, () => {
    field.value = "";
    finishByKey();
  });
  link.replaceWith(field);
  field.select();
}
