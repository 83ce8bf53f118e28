/** @import { Completion, Engine, Step } from "./bindings.js" */

/**
 * @typedef {object} Caller
 * @property {(step: Step) => void} emit
 * @property {() => boolean} isWanted false once the caller has given up
 */

/** Runs completions side by side. An engine cannot be called while it steps, so whatever arrives waits for the next step. */
export class Batch {
  #engine;
  /** @type {{ needsWholeEngine: boolean, start: () => Promise<void> }[]} */
  #waiting = [];
  /** @type {Map<number, Caller & { resolve: (value: void) => void, reject: (error: unknown) => void }>} */
  #running = new Map();
  #nextCall = 0;
  #isStepping = false;

  /** @param {Engine} engine */
  constructor(engine) {
    this.#engine = engine;
  }

  /**
   * @param {Completion} completion
   * @param {Caller} caller
   * @returns {Promise<void>} settles once it is done or no longer wanted
   */
  complete(completion, caller) {
    return new Promise((resolve, reject) => {
      const call = this.#nextCall++;
      const start = async () => {
        caller.emit(this.#engine.start(call, completion));
        this.#running.set(call, { ...caller, resolve, reject });
      };
      this.#enqueue({ needsWholeEngine: false, start: () => start().catch(reject) });
    });
  }

  /**
   * Runs `work` once the earlier completions are done, and before any later one starts.
   * @template T
   * @param {(engine: Engine) => Promise<T>} work
   * @returns {Promise<T>}
   */
  alone(work) {
    return new Promise((resolve, reject) => {
      this.#enqueue({ needsWholeEngine: true, start: () => work(this.#engine).then(resolve, reject) });
    });
  }

  /** @param {{ needsWholeEngine: boolean, start: () => Promise<void> }} task */
  async #enqueue(task) {
    this.#waiting.push(task);
    if (this.#isStepping) return;
    this.#isStepping = true;
    while (this.#waiting.length > 0 || this.#running.size > 0) {
      while (this.#waiting.length > 0 && !(this.#waiting[0].needsWholeEngine && this.#running.size > 0)) {
        await this.#waiting.shift()?.start();
      }
      await this.#step().catch((error) => this.#failAll(error));
    }
    this.#isStepping = false;
  }

  async #step() {
    for (const [call, { isWanted, resolve }] of this.#running) {
      if (isWanted()) continue;
      this.#engine.cancel(call);
      this.#running.delete(call);
      resolve();
    }
    if (this.#running.size === 0) return;
    await this.#engine.step((call, step, error) => {
      const caller = this.#running.get(call);
      if (!step || step.isLast) this.#running.delete(call);
      if (!step) return caller?.reject(error);
      caller?.emit(step);
      if (step.isLast) caller?.resolve();
    });
  }

  /** @param {unknown} error */
  #failAll(error) {
    for (const [call, { reject }] of this.#running) {
      reject(error);
      this.#engine.cancel(call);
    }
    this.#running.clear();
  }
}
