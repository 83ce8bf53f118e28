// Numbers and names as the page shows them.

/** @import { Quant } from "../package/src/types.js" */

/** @type {Record<Quant, string>} */
export const QUANT_NAMES = { none: "As stored", q8: "8-bit", q4: "4-bit" };

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/**
 * @param {number} value
 * @param {string} noun
 */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
export function bytes(value) {
  if (value < 1e5) return `${Math.ceil(value / 1e3)} kB`;
  return value < 999.5e6 ? `${(value / 1e6).toFixed(value < 10e6 ? 1 : 0)} MB` : `${(value / 1e9).toFixed(1)} GB`;
}

/** @param {number} value */
export function parameterCount(value) {
  return `${value < 1e9 ? `${Math.round(value / 1e6)}M` : `${(value / 1e9).toFixed(1)}B`} parameters`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** @param {(string | false | null | undefined)[]} facts */
export const listed = (...facts) => facts.filter(Boolean).join(" · ");

/**
 * A hub id without its owner.
 * @param {string} name
 */
export const shortName = (name) => name.slice(name.lastIndexOf("/") + 1);
