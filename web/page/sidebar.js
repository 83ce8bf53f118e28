// The list of conversations.

import { titleOf } from "./conversation.js";
import { element, find, iconButton } from "./dom.js";

/** @import { Conversation } from "./conversation.js" */

/**
 * @param {Conversation[]} conversations
 * @param {Conversation} current
 * @param {Record<"open" | "remove", (conversation: Conversation) => void>} actions
 */
export function showSidebar(conversations, current, { open, remove }) {
  const rows = conversations.map((conversation) => {
    const title = titleOf(conversation);
    const ariaCurrent = String(conversation === current);
    const link = element("button", { title, dir: "auto", ariaCurrent, onclick: () => open(conversation) }, title);
    const removeIfSure = () => confirm(`Delete “${title}”?`) && remove(conversation);
    return element("div", {}, link, iconButton("trash", "Delete this conversation", removeIfSure));
  });
  find("#conversations").replaceChildren(...rows);
}
