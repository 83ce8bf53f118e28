// Tells the user what went wrong, and what to do next.

import { element, find, iconButton } from "./dom.js";

/** @import { ErrorCode } from "../package/src/types.js" */

/** @typedef {{ label: string, run: () => void }} Remedy */

/** @type {Partial<Record<ErrorCode, string>>} */
const ADVICE = {
  "no-webgpu": "Use a recent Chrome, Edge, Safari or Firefox, with graphics acceleration turned on.",
  "out-of-memory": "Choose a smaller model, the 4-bit format or a shorter context, or close what else uses the GPU.",
  device: "Load the model again; your conversation is kept.",
  storage: "To make room, delete models under “Choose a model”, or free some disk space.",
};
const NOT_FOR_CHAT = "Choose a model that is made for chat; its name often has “Instruct” in it.";

/**
 * @param {string} headline
 * @param {unknown} [error]
 * @param {Remedy} [remedy]
 */
export function noticeNode(headline, error = "", remedy) {
  const { code, message = String(error) } = Object(error);
  const isAboutRoom = code !== "storage" || message.includes("full");
  const cause = message && `${message.replace(/^\p{Ll}+ /u, capitalised).replace(/\.$/, "")}.`;
  const advice = /has no (tokenizer|chat template)/.test(message)
    ? NOT_FOR_CHAT
    : ADVICE[/** @type {ErrorCode} */ (code)];
  const details = [cause, isAboutRoom && advice].filter(Boolean).join(" ");
  const dismiss = () => {
    const next = node.closest("dialog")?.querySelector("input") ?? find("#draft");
    node.remove();
    next.focus();
  };
  const apply = () => {
    dismiss();
    remedy?.run();
  };
  const node = element(
    "div",
    { className: "notice", role: "alert" },
    element("p", {}, element("strong", {}, headline), details),
    remedy && element("button", { className: "outlined", onclick: apply }, remedy.label),
    iconButton("close", "Dismiss", dismiss),
  );
  return node;
}

/**
 * Shows a notice above the message box, in place of an earlier one that says the same.
 * @param {Parameters<typeof noticeNode>} notice
 */
export function notify(...notice) {
  const [node, notices] = [noticeNode(...notice), find("#notices")];
  [...notices.children].find((earlier) => earlier.textContent === node.textContent)?.remove();
  notices.append(node);
  return node;
}

/**
 * Shows a notice of something that is not a fault.
 * @param {string} headline
 * @param {Remedy} [remedy]
 */
export function announce(headline, remedy) {
  notify(headline, "", remedy).classList.add("news");
}

/** @param {string} word */
const capitalised = (word) => word[0].toUpperCase() + word.slice(1);
