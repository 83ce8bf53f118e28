// The queue of models that are downloaded without being loaded.

import { downloadModel } from "../package/src/index.js";
import { announce, notify } from "./notices.js";
import { ProgressCard } from "./progress.js";

/** @import { Plan } from "./loader.js" */
/** @import { Preferences } from "./preferences.js" */

export class Downloads {
  /** @type {Map<string, AbortController>} by the id of the copy */
  #queued = new Map();
  /** They run one at a time, so that the first is usable early. This settles after the last. */
  #last = Promise.resolve();
  #preferences;
  #onChange;

  /**
   * @param {Preferences} preferences
   * @param {() => void} onChange
   */
  constructor(preferences, onChange) {
    this.#preferences = preferences;
    this.#onChange = onChange;
  }

  /** @param {Plan} plan */
  add(plan) {
    if (this.has(plan.copyId)) return;
    const stopper = new AbortController();
    const card = new ProgressCard(`Downloading ${plan.name}`, "stored", () => this.cancel(plan.copyId));
    stopper.signal.onabort = () => card.remove();
    this.#queued.set(plan.copyId, stopper);
    this.#last = this.#last.then(() => this.#run(plan, card, stopper.signal));
  }

  /** @param {string} copyId */
  has(copyId) {
    return this.#queued.has(copyId);
  }

  /**
   * What has arrived stays in storage.
   * @param {string} copyId
   */
  cancel(copyId) {
    this.#queued.get(copyId)?.abort();
    this.#queued.delete(copyId);
  }

  /**
   * @param {Plan} plan
   * @param {ProgressCard} card
   * @param {AbortSignal} signal
   */
  async #run(plan, card, signal) {
    const { source, name, quant, copyId } = plan;
    try {
      await downloadModel(source, { ...this.#preferences.access, quant, signal, onProgress: (it) => card.show(it) });
      announce(`${name} is stored in this browser.`);
    } catch (error) {
      if (signal.aborted) return;
      notify(`${name} could not be downloaded.`, error, { label: "Try again", run: () => this.add(plan) });
    }
    this.cancel(copyId);
    this.#onChange();
  }
}
