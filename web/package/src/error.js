/** @import { ErrorCode } from "./types.js" */

export class WarpweftError extends Error {
  name = "WarpweftError";

  /**
   * @param {ErrorCode} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/**
 * What was thrown, in a form that survives the way out of a worker.
 * @param {unknown} thrown
 * @returns {{ code: ErrorCode, message: string }}
 */
export function describe(thrown) {
  const { code, message = String(thrown) } = Object(thrown);
  // The code of a DOMException is a number.
  return { code: typeof code === "string" ? /** @type {ErrorCode} */ (code) : "device", message };
}
