// The rows of the lists in which a model is picked.

import { element, iconButton } from "./dom.js";
import { QUANT_NAMES, bytes, count, listed, parameterCount } from "./wording.js";

/** @import { CatalogueEntry, Copy, FoundModel, ModelChoice } from "../package/src/types.js" */

/**
 * @param {Copy} copy
 * @param {string} state
 * @param {Record<"choose" | "remove", () => void>} actions
 */
export function copyRow({ name, quant, bytes: size, isComplete, problem }, state, { choose, remove }) {
  const facts = listed(QUANT_NAMES[quant], bytes(size), !isComplete && "incomplete; choose it to go on");
  const row = choiceRow(name, problem ?? facts, state, problem ? undefined : choose);
  row.append(iconButton("trash", `Delete ${name}`, remove));
  return row;
}

/**
 * @param {CatalogueEntry} entry
 * @param {string} state
 * @param {() => void} choose
 */
export function catalogueRow({ name, about, downloadBytes, tried, inspection: { proposal } }, state, choose) {
  const verdict = proposal ? `Fits in ${QUANT_NAMES[proposal.quant]}` : "Too large";
  const facts = listed(`${bytes(downloadBytes)} download`, !tried && "not yet tried", about);
  const row = choiceRow(name, facts, state || verdict, choose);
  row.classList.toggle("too-large", !proposal && !state);
  return row;
}

/**
 * @param {FoundModel} found
 * @param {string} state
 * @param {() => void} choose
 */
export function foundRow({ id, parameters, downloads, isGguf, isGated }, state, choose) {
  const size = parameters !== null && parameterCount(parameters);
  const facts = listed(size, isGguf && "GGUF", count(downloads, "download"), isGated && "needs a token");
  return choiceRow(id, facts, state, choose);
}

/**
 * @param {ModelChoice} file
 * @param {string} state
 * @param {number} gpuMemory
 * @param {() => void} choose
 */
export function fileRow({ name, bytes: size, isSupported, isProposed }, state, gpuMemory, choose) {
  const verdict = isProposed ? "Proposed" : !isSupported ? "Not supported" : size > gpuMemory ? "Too large" : "";
  const tag = name.slice(name.lastIndexOf(":") + 1);
  return choiceRow(tag, `${bytes(size)} download`, state || verdict, isSupported ? choose : undefined);
}

/**
 * @param {string} name
 * @param {string} facts
 * @param {string} badge
 * @param {() => void} [onclick] without it, the row is disabled
 */
function choiceRow(name, facts, badge, onclick) {
  const text = element("span", {}, element("strong", {}, name), element("span", { className: "fine" }, facts));
  const mark = badge && element("span", { className: "badge" }, badge);
  return element("li", {}, element("button", { className: "choice", onclick, disabled: !onclick }, text, mark));
}
