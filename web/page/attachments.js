// Text files that go with a message.

import { element, icon, iconButton } from "./dom.js";
import { bytes, count, number } from "./wording.js";

/** @import { Model } from "../package/src/types.js" */
/** @import { Attachment } from "./conversation.js" */

/** About a million tokens. */
const LARGEST_FILE_BYTES = 4e6;

/**
 * @param {File} file
 * @param {Pick<Model, "context" | "countTokens">} model
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file, model) {
  if (file.size > LARGEST_FILE_BYTES) {
    throw new Error(`it has ${bytes(file.size)}, and the limit is ${bytes(LARGEST_FILE_BYTES)}`);
  }
  const text = decoded(await file.arrayBuffer()).replaceAll("\r\n", "\n");
  if (!text.trim()) throw new Error("it is empty");
  const tokens = await model.countTokens(text);
  if (tokens >= model.context) {
    const advice = "attach a part of it, or load the model with a longer context";
    throw new Error(`it has ${count(tokens, "token")} and the context holds ${number(model.context)}; ${advice}`);
  }
  return { name: file.name, text, tokens };
}

/** @param {ArrayBuffer} content */
function decoded(content) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(content);
    // UTF-16 and many binary formats are valid UTF-8 but for these.
    if (!text.includes("\0")) return text;
  } catch {
    // Refused below.
  }
  throw new Error("it is not plain text in UTF-8; save it as that, and attach it again");
}

/**
 * Shows `files` in `parent`. With `onRemoved`, each has a button that takes it out of that array.
 * @param {HTMLElement} parent
 * @param {Attachment[]} files
 * @param {() => void} [onRemoved]
 */
export function showAttachments(parent, files, onRemoved) {
  const chips = files.map(({ name, tokens }, index) => {
    const remove = () => {
      files.splice(index, 1);
      showAttachments(parent, files, onRemoved);
      onRemoved?.();
    };
    const label = [element("span", {}, name), element("span", { className: "fine" }, count(tokens, "token"))];
    const button = onRemoved && iconButton("close", `Remove ${name}`, remove);
    return element("span", { className: "chip" }, icon("file"), label, button);
  });
  parent.replaceChildren(...chips);
  return parent;
}
