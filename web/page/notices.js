// Tells the user what went wrong, and what to do next.

import { element, find, iconButton } from "./dom.js";

/** @import { ErrorCode } from "../package/src/types.js" */

/** @typedef {{ label: string, run: () => void }} Remedy */

/** @type {Partial<Record<ErrorCode, string>>} */
const ADVICE = {
  "no-webgpu": "Use a recent Chrome, Edge, Safari or Firefox, with graphics acceleration turned on.",
  download: "Check your connection and try again; what has arrived is kept.",
  "out-of-memory": "Choose a smaller model, the 4-bit format or a shorter context, or close what else uses the GPU.",
  "too-long": "Even alone, the last message leaves no room for a reply.",
  device: "Load the model again; your conversation is kept.",
  storage: "To make room, delete models under “Choose a model”, or free some disk space.",
};

/**
 * @param {string} headline
 * @param {unknown} [error]
 * @param {Remedy} [remedy]
 */
export function noticeNode(headline, error = "", remedy) {
  const { code, message = String(error) } = Object(error);
  const isAboutRoom = code !== "storage" || message.includes("full");
  const cause = message && `${message.replace(/^\p{Ll}+ /u, capitalised).replace(/\.$/, "")}.`;
  const details = [cause, isAboutRoom && ADVICE[/** @type {ErrorCode} */ (code)]].filter(Boolean).join(" ");
  const apply = () => {
    node.remove();
    remedy?.run();
  };
  const node = element(
    "div",
    { className: "notice", role: "alert" },
    element("p", {}, element("strong", {}, headline), details),
    remedy && element("button", { className: "outlined", onclick: apply }, remedy.label),
    iconButton("close", "Dismiss", () => node.remove()),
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

/** @param {string} word */
const capitalised = (word) => word[0].toUpperCase() + word.slice(1);
