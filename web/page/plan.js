// The dialog's second step: in which format, and with how much context?

import { element, find } from "./dom.js";
import { QUANT_NAMES, bytes, listed, number, parameterCount } from "./wording.js";

/** @import { Quant } from "../package/src/types.js" */
/** @import { Candidate } from "./candidate.js" */
/** @import { Plan } from "./loader.js" */
/** @import { Settings } from "./store.js" */

/** @type {Record<Quant, string>} */
const QUALITIES = { none: "Exactly as it is", q8: "Almost the same answers", q4: "Somewhat worse answers" };
/** For a model that is loaded although it is not expected to fit. */
const MODEST_CONTEXT = 2048;

/**
 * @param {Candidate} candidate
 * @param {Settings} settings
 * @param {(plan: Plan, action: "load" | "download") => void} onAccepted
 */
export function showPlan(candidate, { gpuMemory, contexts }, onAccepted) {
  const { source, name, inspection, isRemote, downloadBytes, formats } = candidate;
  const { family, parameters, maxContext, cacheBytesPerToken, proposal } = inspection;
  // What is stored, or partly stored, is not fetched again in another format.
  const proposed =
    formats.find(({ copy }) => copy?.isComplete) ??
    formats.find(({ copy }) => copy) ??
    formats.find(({ quant }) => quant === proposal?.quant) ??
    formats[formats.length - 1];
  const form = find("#plan", "form");
  const chosen = () => formats.find(({ quant }) => quant === form.quant.value) ?? proposed;
  const needsDownload = () => isRemote && !chosen().copy?.isComplete;

  find("#plan-name").textContent = name;
  find("#formats").replaceChildren(...formats.map((format) => formatOption(format, format === proposed)));
  form.context.max = maxContext;
  const remembered = Object.hasOwn(contexts, name) ? contexts[name] : undefined;
  form.context.value = Math.min(maxContext, remembered ?? proposal?.context ?? MODEST_CONTEXT);

  const showTotal = () => {
    const { weightBytes, scratchBytes, longestContext, copy } = chosen();
    const download = isRemote && !copy && downloadBytes > 0 && `${bytes(downloadBytes)} to download`;
    const limit = `up to ${number(maxContext)} tokens`;
    find("#plan-facts").textContent = listed(family, parameterCount(parameters), limit, download);
    const context = form.context.valueAsNumber || 0;
    // The engine's memory plan says what fits. The sum is only for showing.
    const fits = longestContext > 0 && context <= longestContext;
    const total = weightBytes + scratchBytes + cacheBytesPerToken * context;
    Object.assign(find("#plan-meter", "meter"), { max: gpuMemory, high: 0.95 * gpuMemory, value: total });
    const verdict = fits ? "of" : "too much for";
    const memory = `Takes ${bytes(total)} of GPU memory, ${verdict} the ${bytes(gpuMemory)} planned for`;
    find("#plan-total").textContent = `${memory}, and keeps ${bytes(weightBytes)} in this browser.`;
    find("#plan-load").textContent = fits ? "Load" : "Try anyway";
    find("#plan-download").hidden = !needsDownload();
  };
  form.oninput = showTotal;
  showTotal();

  const accept = (/** @type {"load" | "download"} */ action) => {
    if (!form.reportValidity()) return;
    const { quant, copyId } = chosen();
    const context = form.context.valueAsNumber;
    onAccepted({ source, name, quant, copyId, context, needsDownload: needsDownload() }, action);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    accept("load");
  };
  find("#plan-download").onclick = () => accept("download");
  find("#plan-name").focus();
}

/**
 * @param {Candidate["formats"][number]} format
 * @param {boolean} checked
 */
function formatOption({ quant, weightBytes, longestContext, copy }, checked) {
  const room = longestContext > 0 ? `Room for ${number(longestContext)} tokens` : "Does not fit";
  const stored = copy && (copy.isComplete ? "Stored" : `Goes on from ${bytes(copy.bytes)}`);
  return element(
    "label",
    {},
    element("input", { type: "radio", name: "quant", value: quant, checked }),
    element("strong", {}, listed(QUANT_NAMES[quant], bytes(weightBytes))),
    element("span", { className: "fine" }, QUALITIES[quant]),
    element("span", { className: "fine" }, room),
    stored && element("span", { className: "badge" }, stored),
  );
}
