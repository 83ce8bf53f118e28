// Makes sense of what a caller names as a model's source.

import { WarpweftError } from "./error.js";
import { pathInFolder } from "./local-files.js";

/** @import { ModelSource } from "./types.js" */

/**
 * Where files come from. The same `key` means the same files.
 * @typedef {{ kind: "hub" | "url" | "folder", name: string, key: string, files?: File[] }} Origin
 */

const DEFAULT_HUB = "https://huggingface.co";
const HUB_ID = /^(\w[\w.-]{0,95}\/)?\w[\w.-]{0,95}$/;

/**
 * @param {ModelSource} source
 * @param {string} [hub]
 * @returns {Promise<Origin | { kind: "copy", id: string }>}
 */
export async function originOf(source, hub = DEFAULT_HUB) {
  if (typeof source === "string" || source instanceof URL) return remoteOrigin(String(source).trim(), folderUrl(hub));
  if (Symbol.iterator in Object(source)) return localOrigin([.../** @type {File[]} */ (source)]);
  const { id } = Object(source);
  if (typeof id === "string") return { kind: "copy", id };
  throw new WarpweftError("request", "a model's source must be a hub id, a URL, a list of files or a copy");
}

/**
 * @param {string} text
 * @param {string} hub
 * @returns {Origin}
 */
function remoteOrigin(text, hub) {
  // People paste the address of a model's page.
  const site = [hub, `${DEFAULT_HUB}/`].find((site) => text.startsWith(site));
  const id = site ? text.slice(site.length).replace(/(\/tree\/main)?\/?$/, "") : text;
  if (HUB_ID.test(id)) return { kind: "hub", name: id, key: `${hub}${id}/` };
  if (!/^(https?:|[./])/i.test(text)) {
    const quoted = JSON.stringify(text.slice(0, 100));
    throw new WarpweftError("request", `${quoted} is neither a hub id, which has the form owner/name, nor a URL`);
  }
  const key = folderUrl(text);
  return { kind: "url", name: key.split("/").at(-2) ?? key, key };
}

/** @param {string} text */
function folderUrl(text) {
  const url = URL.canParse(text, globalThis.location?.href) && new URL(text, globalThis.location?.href);
  if (!url || !/^https?:$/.test(url.protocol) || url.search || url.username) {
    throw new WarpweftError("request", `${text} is not the HTTP address of a folder, without a query or a password`);
  }
  return `${url.origin}${url.pathname.replace(/\/?$/, "/")}`;
}

/**
 * @param {File[]} chosen
 * @returns {Promise<Origin>}
 */
async function localOrigin(chosen) {
  // Of the folders within it, only that of the further chat templates is the checkpoint's.
  const isOwn = (/** @type {File} */ file) => /^(additional_chat_templates\/)?[^/]+$/.test(pathInFolder(file));
  const files = chosen.filter((file) => file instanceof File && isOwn(file));
  if (!files.some(({ name }) => name === "config.json")) {
    throw new WarpweftError("model", "the folder has no config.json; choose the one that holds it and the weights");
  }
  // A folder that has changed must not be taken for its old copy.
  const listing = files.map(({ name, size, lastModified }) => `${name} ${size} ${lastModified}`).sort();
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(listing.join("\n")));
  const key = new DataView(digest).getBigUint64(0).toString(16);
  return { kind: "folder", name: files[0].webkitRelativePath?.split("/")[0] || "a local folder", key, files };
}
