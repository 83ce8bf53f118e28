// The page's link to chromium.py. The page reports as it goes, so that a step that dies leaves what it had.

/**
 * @typedef {object} Step what the page is to do
 * @property {string} id
 * @property {"probe" | "speed" | "logits"} task
 * @property {"warpweft" | "wllama"} engine
 * @property {string} model
 * @property {number} context
 * @property {number} prompt
 * @property {number} generate
 * @property {boolean} keep
 * @property {boolean} allow_cpu
 * @property {import("../../../web/package/src/types.js").Feature[]} without
 * @property {number} first this browser's first job of logits
 * @property {number} stride the distance to its next
 */

/** @type {Step} */
export const step = JSON.parse(new URLSearchParams(location.search).get("step") ?? "");

/** @param {object} fields */
export const report = (fields) => fetch(`/report/${step.id}`, { method: "POST", body: JSON.stringify(fields) });

/** @param {number[]} numbers */
export const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

/** @param {unknown} error */
export function describe(error) {
  const { code, name, message = error } = Object(error);
  return `${code ?? name}: ${message}`;
}

/** @param {string} path of a module on the kit's server */
export const served = (path) => import(path);

/** @returns {Promise<typeof import("../../../web/package/src/types.js")>} */
export const warpweft = () => served("/package/src/index.js");
