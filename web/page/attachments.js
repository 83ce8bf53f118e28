// Text files and PDFs that go with a message.

import { decodeTextFile, isPdf } from "../package/src/bindings.js";
import { element, icon, iconButton } from "./dom.js";
import { count, number } from "./wording.js";

/** @import { Attachment } from "../package/src/bindings.js" */
/** @import { Model } from "../package/src/types.js" */

/** This is the desktop app's limit for a PDF. `decodeTextFile` has a lower one for text. */
const LARGEST_FILE_MIB = 64;

/**
 * @param {File} file
 * @param {Pick<Model, "context" | "countTokens">} [model]
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file, model) {
  if (file.size > LARGEST_FILE_MIB << 20) throw new Error(`it is larger than the limit of ${LARGEST_FILE_MIB} MiB`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const text = isPdf(bytes.subarray(0, 16)) ? await pdfText(bytes) : decodeTextFile(bytes, "it");
  if (!text.trim()) throw new Error("it is empty");
  if (!model) return { name: file.name, text };
  const tokens = await model.countTokens(text);
  if (tokens >= model.context) {
    const advice = "attach a part of it, or load the model with a longer context";
    throw new Error(`it has ${count(tokens, "token")} and the context holds ${number(model.context)}; ${advice}`);
  }
  return { name: file.name, text, tokens };
}

/**
 * Each PDF gets a worker of its own, since reading may take seconds, and a damaged file may crash the reader.
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @returns {Promise<string>}
 */
function pdfText(bytes) {
  const worker = new Worker(new URL("./pdf-worker.js", import.meta.url), { type: "module" });
  worker.postMessage(bytes, [bytes.buffer]);
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data: { text, problem } }) => (problem ? reject(new Error(`it ${problem}`)) : resolve(text));
    worker.onerror = () => reject(new Error("the reader of PDFs could not be fetched; check your connection"));
  }).finally(() => worker.terminate());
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
    const size = tokens !== undefined && element("span", { className: "fine" }, count(tokens, "token"));
    const button = onRemoved && iconButton("close", `Remove ${name}`, remove);
    return element("span", { className: "chip" }, icon("file"), element("span", {}, name), size, button);
  });
  parent.replaceChildren(...chips);
  return parent;
}
