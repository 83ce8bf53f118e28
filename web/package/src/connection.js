import { WarpweftError, describe } from "./error.js";

/** @import { Methods } from "./worker.js" */

/**
 * @typedef {object} PendingCall
 * @property {(result: any) => void} resolve
 * @property {(reason: unknown) => void} reject
 * @property {(event: any) => void} [onEvent]
 */

/** A worker, and the calls that it has not answered yet. */
export class Connection {
  // Bundlers find the worker by exactly this form.
  #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  /** @type {Map<number, PendingCall>} */
  #pending = new Map();
  #nextId = 0;
  /** @type {WarpweftError | undefined} */
  #closedBy;

  constructor() {
    this.#worker.onmessage = ({ data: { id, event, result, error } }) => {
      const call = this.#pending.get(id);
      if (event) call?.onEvent?.(event);
      else if (error) call?.reject(new WarpweftError(error.code, error.message, error.choices));
      else call?.resolve(result);
    };
    // Only a script that fails to load gives no message.
    this.#worker.onerror = ({ message }) => {
      if (message) this.close(new WarpweftError("device", `the engine crashed: ${message}`));
      else this.close(new WarpweftError("download", "cannot fetch the engine's scripts"));
    };
  }

  /**
   * @template {keyof Methods} Name
   * @param {Name} method
   * @param {Parameters<Methods[Name]>[0]} input
   * @param {{ signal?: AbortSignal, onEvent?: PendingCall["onEvent"] }} options
   * @returns {Promise<Awaited<ReturnType<Methods[Name]>>>}
   */
  async call(method, input, { signal, onEvent } = {}) {
    signal?.throwIfAborted();
    if (this.#closedBy) throw this.#closedBy;
    const id = this.#nextId++;
    try {
      this.#worker.postMessage({ id, method, input });
    } catch (error) {
      throw new WarpweftError("request", `only plain data can be given: ${describe(error).message}`);
    }
    const abort = () => {
      this.#worker.postMessage({ id });
      this.#pending.get(id)?.reject(signal?.reason);
    };
    signal?.addEventListener("abort", abort);
    try {
      /** @type {Promise<any>} */
      const answer = new Promise((resolve, reject) => this.#pending.set(id, { resolve, reject, onEvent }));
      return await answer;
    } finally {
      signal?.removeEventListener("abort", abort);
      this.#pending.delete(id);
    }
  }

  /** Ends the worker, and with it its downloads, its memory and its device. */
  close(reason = new WarpweftError("unloaded", "the model has been unloaded")) {
    this.#closedBy ??= reason;
    this.#worker.terminate();
    for (const call of this.#pending.values()) call.reject(this.#closedBy);
  }
}
