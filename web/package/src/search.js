import { readSearchAnswer, searchPath } from "./bindings.js";
import { WarpweftError } from "./error.js";
import { Downloader } from "./http.js";

/** @import { Access } from "./origin.js" */

const LARGEST_ANSWER_BYTES = 16 << 20;

/**
 * Asks the hub for the models that match `words`, and keeps those that the engine can run.
 * @param {string} words
 * @param {Access} access
 */
export async function search(words, access) {
  const url = access.hub + searchPath(words).slice(1);
  const { response, bytes } = await new Downloader({}, access).getWhole(url, LARGEST_ANSWER_BYTES);
  if (!bytes) throw new WarpweftError("download", `cannot search ${access.hub}: the server answers ${response.status}`);
  return readSearchAnswer(bytes);
}
