// The dialog's second step: in which format, and with how much context?

import { element, find } from "./dom.js";
import { QUANT_NAMES, bytes, listed, number } from "./wording.js";

/** @import { Inspection, ModelSource, Quant } from "../package/src/types.js" */
/** @import { Plan } from "./loader.js" */

/**
 * @typedef {object} Candidate
 * @property {ModelSource} source
 * @property {string} name
 * @property {Inspection} inspection
 * @property {number} downloadBytes
 * @property {Quant} [fixedQuant] that of a stored copy, which can only be loaded as it is
 */

/** @type {Record<Quant, string>} */
const QUALITIES = { none: "Exactly as it is", q8: "Almost the same answers", q4: "Somewhat worse answers" };
/** For a model that is loaded although it is not expected to fit. */
const MODEST_CONTEXT = 2048;

/**
 * @param {Candidate} candidate
 * @param {number} gpuMemory
 * @param {(plan: Plan) => void} onAccepted
 */
export function showPlan({ source, name, inspection, downloadBytes, fixedQuant }, gpuMemory, onAccepted) {
  const { family, parameters, maxContext, cacheBytesPerToken, proposal } = inspection;
  const formats = fixedQuant ? [{ ...inspection.formats[0], quant: fixedQuant }] : inspection.formats;
  const proposed = formats.find(({ quant }) => quant === proposal?.quant) ?? formats[formats.length - 1];
  const form = find("#plan", "form");
  const chosen = () => formats.find(({ quant }) => quant === form.quant.value) ?? proposed;
  const size = parameters < 1e9 ? `${Math.round(parameters / 1e6)}M` : `${(parameters / 1e9).toFixed(1)}B`;

  find("#plan-name").textContent = name;
  const download = downloadBytes > 0 && `${bytes(downloadBytes)} to download`;
  find("#plan-facts").textContent = listed(
    family,
    `${size} parameters`,
    `up to ${number(maxContext)} tokens`,
    download,
  );
  find("#formats").replaceChildren(...formats.map((format) => formatOption(format, format === proposed)));
  form.context.max = maxContext;
  form.context.value = proposal?.context ?? Math.min(maxContext, MODEST_CONTEXT);

  const showTotal = () => {
    const { weightBytes, scratchBytes, longestContext } = chosen();
    const context = form.context.valueAsNumber || 0;
    // The engine's memory plan says what fits. The sum is only for showing.
    const fits = longestContext > 0 && context <= longestContext;
    const total = weightBytes + scratchBytes + cacheBytesPerToken * context;
    Object.assign(find("#plan-meter", "meter"), { max: gpuMemory, high: 0.95 * gpuMemory, value: total });
    const verdict = fits ? "of" : "too much for";
    const memory = `Takes ${bytes(total)} of GPU memory, ${verdict} the ${bytes(gpuMemory)} planned for`;
    find("#plan-total").textContent = `${memory}, and keeps ${bytes(weightBytes)} in this browser.`;
    find("#plan-load").textContent = fits ? "Load" : "Try anyway";
  };
  form.oninput = showTotal;
  showTotal();
  form.onsubmit = (event) => {
    event.preventDefault();
    onAccepted({ source, name, quant: chosen().quant, context: form.context.valueAsNumber });
  };
  find("#plan-load").focus();
}

/**
 * @param {Inspection["formats"][number]} format
 * @param {boolean} checked
 */
function formatOption({ quant, weightBytes, longestContext }, checked) {
  const room = longestContext > 0 ? `Room for ${number(longestContext)} tokens` : "Does not fit";
  return element(
    "label",
    {},
    element("input", { type: "radio", name: "quant", value: quant, checked }),
    element("strong", {}, listed(QUANT_NAMES[quant], bytes(weightBytes))),
    element("span", { className: "fine" }, QUALITIES[quant]),
    element("span", { className: "fine" }, room),
  );
}
