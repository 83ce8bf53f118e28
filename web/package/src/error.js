/** @import { ErrorCode, ModelChoice } from "./types.js" */

export class WarpweftError extends Error {
  name = "WarpweftError";

  /**
   * @param {ErrorCode} code
   * @param {string} message
   * @param {ModelChoice[]} [choices]
   */
  constructor(code, message, choices) {
    super(message);
    this.code = code;
    this.choices = choices;
  }
}

/**
 * What was thrown, in a form that survives the way out of a worker.
 * @param {unknown} thrown
 * @returns {{ code: ErrorCode, message: string, choices?: ModelChoice[] }}
 */
export function describe(thrown) {
  const { code, message = String(thrown), choices } = Object(thrown);
  // The code of a DOMException is a number.
  return { code: typeof code === "string" ? /** @type {ErrorCode} */ (code) : "device", message, choices };
}
