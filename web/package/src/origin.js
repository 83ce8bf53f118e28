// Makes sense of what a caller names as a model's source.

import { WarpweftError } from "./error.js";
import { pathInFolder } from "./local-files.js";

/** @import { ModelSource } from "./types.js" */

/**
 * Where files come from.
 * @typedef {object} Origin
 * @property {"hub" | "url" | "folder"} kind
 * @property {string} name
 * @property {string} key with `branch` and `tag`, the same key means the same files
 * @property {string} [branch] or any other revision on the hub but `main`
 * @property {string} [tag] picks a GGUF model, by its quantisation or its path
 * @property {File[]} [files]
 */

/**
 * @typedef {object} Access
 * @property {string} hub its address, which ends with a slash
 * @property {string} [token] goes to that address and to no other
 */

const DEFAULT_HUB = "https://huggingface.co";
const HUB_SITE = /^(https?:\/\/)?(www\.)?(huggingface|hf)\.co\//i;
const HUB_NAME = /^(?<id>(?:\w[\w.-]{0,95}\/)?\w[\w.-]{0,95})(?:@(?<branch>[^@:]+))?(?::(?<tag>[^@:]+))?$/;

/**
 * @param {ModelSource} source
 * @param {string} [hub]
 * @returns {Promise<Origin | { kind: "copy", id: string }>}
 */
export async function originOf(source, hub = DEFAULT_HUB) {
  if (typeof source === "string" || source instanceof URL) return remoteOrigin(String(source).trim(), folderUrl(hub));
  if (source instanceof File) return localOrigin([source]);
  if (Symbol.iterator in Object(source)) return localOrigin([.../** @type {File[]} */ (source)]);
  const { id } = Object(source);
  if (typeof id === "string") return { kind: "copy", id };
  throw new WarpweftError("request", "a model's source must be a hub id, a URL, a list of files or a copy");
}

/**
 * @param {string} [hub]
 * @param {string} [token]
 * @returns {Access}
 */
export function accessOf(hub = DEFAULT_HUB, token) {
  const trimmed = String(token ?? "").trim();
  if (!/^[!-~]*$/.test(trimmed)) {
    throw new WarpweftError("request", "the token has a space or a character that no token has; copy it again");
  }
  return { hub: folderUrl(hub), token: trimmed };
}

/**
 * @param {string} text
 * @param {string} hub
 * @returns {Origin}
 */
function remoteOrigin(text, hub) {
  // People paste the address of a model's page, or of one of its files.
  const site = text.startsWith(hub) ? hub : HUB_SITE.exec(text)?.[0];
  const path = site ? text.slice(site.length) : text;
  const { id, branch, tag } = (site ? onPage(path) : HUB_NAME.exec(path)?.groups) ?? {};
  if (id && [branch, tag].every((part) => part === undefined || isPlainPath(part))) {
    const picked = { ...(branch && branch !== "main" && { branch }), ...(tag && { tag }) };
    const name = `${id}${picked.branch ? `@${branch}` : ""}${tag ? `:${tag}` : ""}`;
    return { kind: "hub", name, key: `${hub}${id}/`, ...picked };
  }
  if (!/^(https?:|[./])/i.test(text)) {
    const quoted = JSON.stringify(text.slice(0, 100));
    throw new WarpweftError("request", `${quoted} is neither a hub id, which has the form owner/name, nor a URL`);
  }
  const key = folderUrl(text);
  const name = key.split("/").at(-2) ?? key;
  return isGguf(name)
    ? { kind: "url", name, key: key.slice(0, -name.length - 1), tag: name }
    : { kind: "url", name, key };
}

/**
 * @param {string} address what follows the hub's own
 * @returns {{ id?: string, branch?: string, tag?: string } | undefined}
 */
function onPage(address) {
  const [path, query] = address.split("#")[0].split("?");
  // The hub's list of quantisations links to the repository's page with this query.
  const shown = new URLSearchParams(query).get("show_file_info") ?? undefined;
  const [, name, view, branch, file] = /^(.*?)(?:\/(tree|blob|resolve)\/([^/]+)(?:\/(.+?))?)?\/?$/.exec(path) ?? [];
  const named = HUB_NAME.exec(name ?? "")?.groups;
  const unescaped = (/** @type {string | undefined} */ part) => part?.replace(/%2f/gi, "/").replace(/%2b/gi, "+");
  const tag = view === "tree" || isGguf(file ?? "") ? unescaped(file) : undefined;
  return named && { id: named.id, branch: unescaped(branch) ?? named.branch, tag: tag ?? shown ?? named.tag };
}

/** @param {string} file */
export const isGguf = (file) => /\.gguf$/i.test(file);

/**
 * Whether a path stays within its folder, and needs no escapes in a URL.
 * @param {string} path
 */
export const isPlainPath = (path) => path.split("/").every((name) => /^[\w+-][\w.+-]*$/.test(name));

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
  // Of the folders within it, the checkpoint's are that of the further chat templates, and an embedder's modules.
  const isOwn = (/** @type {File} */ file) =>
    /^((additional_chat_templates|\d+_\w+)\/)?[^/]+$/.test(pathInFolder(file));
  const files = chosen.filter((file) => file instanceof File && isOwn(file));
  if (!files.some(({ name }) => name === "config.json" || isGguf(name))) {
    throw new WarpweftError("model", "the folder has no config.json and no GGUF file; choose the one with the weights");
  }
  // A folder that has changed must not be taken for its old copy.
  const listing = files.map(({ name, size, lastModified }) => `${name} ${size} ${lastModified}`).sort();
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(listing.join("\n")));
  const key = new DataView(digest).getBigUint64(0).toString(16);
  const name = files[0].webkitRelativePath?.split("/")[0] || files.find(({ name }) => isGguf(name))?.name;
  return { kind: "folder", name: name ?? "a local folder", key, files };
}
