// The model that the page has, and the loading of one.

import { WarpweftError, loadModel } from "../package/src/index.js";
import { find } from "./dom.js";
import { notify } from "./notices.js";
import { keepWholePage } from "./offline.js";
import { ProgressCard } from "./progress.js";
import { QUANT_NAMES, listed, number, shortName } from "./wording.js";

/** @import { Model, ModelSource, Progress, Quant } from "../package/src/types.js" */
/** @import { Downloads } from "./downloads.js" */
/** @import { Preferences } from "./preferences.js" */

/**
 * @typedef {object} Plan
 * @property {ModelSource} source
 * @property {string} name
 * @property {Quant} quant
 * @property {number} context
 * @property {string} copyId the id that its copy has or will have
 * @property {boolean} [needsDownload]
 */

export class Loader {
  /** @type {Model | undefined} */
  model;
  #preferences;
  #downloads;
  #onChange;
  /** @type {Plan | undefined} */
  #plan;
  /** @type {{ stopper: AbortController, card: ProgressCard } | undefined} */
  #loading;
  /** @type {Promise<void>} It settles when the latest load ends. */
  #loaded = Promise.resolve();
  /** @type {HTMLElement | undefined} */
  #failure;

  /**
   * @param {Preferences} preferences
   * @param {Downloads} downloads
   * @param {() => void} onChange
   */
  constructor(preferences, downloads, onChange) {
    this.#preferences = preferences;
    this.#downloads = downloads;
    this.#onChange = onChange;
  }

  get isLoading() {
    return this.#loading !== undefined;
  }

  /** The id of the copy that is being loaded. */
  get loadingCopy() {
    return this.#loading && this.#plan?.copyId;
  }

  /**
   * Waits for the load that is under way.
   * @param {AbortSignal} signal
   */
  async ready(signal) {
    const aborted = new Promise((resolve) => signal.addEventListener("abort", resolve));
    while (this.#loading && !signal.aborted) await Promise.race([this.#loaded, aborted]);
    if (!this.model) throw new WarpweftError("model", "no model is loaded");
    return this.model;
  }

  /**
   * If this interrupts the download of another model, that goes on in the queue.
   * @param {Plan} plan
   */
  load(plan) {
    if (this.#loading && this.#plan?.needsDownload) this.#downloads.add(this.#plan);
    this.#downloads.cancel(plan.copyId);
    this.unload();
    const card = new ProgressCard(`Loading ${plan.name}`, "on the GPU", () => this.unload());
    [this.#plan, this.#loading] = [plan, { stopper: new AbortController(), card }];
    this.#show();
    this.#loaded = this.#run(plan, card, this.#loading.stopper.signal);
  }

  /** Also cancels a load. */
  unload() {
    this.#loading?.stopper.abort();
    this.model?.unload();
    this.#failure?.remove();
    this.model = undefined;
    this.#endLoading();
  }

  /**
   * Gives up a model whose device has failed.
   * @param {unknown} error
   */
  abandon(error) {
    this.unload();
    this.#offerAgain("The model has stopped.", error);
  }

  /**
   * @param {Plan} plan
   * @param {ProgressCard} card
   * @param {AbortSignal} signal
   */
  async #run(plan, card, signal) {
    const { source, name, quant, context } = plan;
    const onWarning = (/** @type {Error} */ warning) => notify(`No copy of ${name} is kept in this browser.`, warning);
    const onProgress = (/** @type {Progress} */ progress) => card.show(progress);
    try {
      const model = await loadModel(source, {
        ...this.#preferences.access,
        quant,
        context,
        signal,
        onWarning,
        onProgress,
      });
      const { copyId: id } = (this.model = model);
      if (id) this.#plan = { ...plan, source: { id }, needsDownload: false };
      keepWholePage();
      await this.#preferences.change({ lastModel: id ? { id, name, quant, context } : null });
    } catch (error) {
      if (!signal.aborted) this.#offerAgain(`${name} could not be loaded.`, error);
    }
    // Another load may have begun.
    if (!signal.aborted) this.#endLoading();
  }

  #endLoading() {
    this.#loading?.card.remove();
    this.#loading = undefined;
    this.#show();
  }

  /**
   * @param {string} headline
   * @param {unknown} error
   */
  #offerAgain(headline, error) {
    const plan = /** @type {Plan} */ (this.#plan);
    const mayPass = ["download", "device"].includes(Object(error).code);
    this.#failure = notify(headline, error, mayPass ? { label: "Load again", run: () => this.load(plan) } : undefined);
  }

  #show() {
    const [model, plan] = [this.model, this.model || this.#loading ? this.#plan : undefined];
    const format = plan && plan.quant !== "none" && QUANT_NAMES[plan.quant];
    const device = model?.device.software && "on the CPU, which is slow";
    find("#model-name").textContent = plan ? shortName(plan.name) : "Choose a model";
    find("#model-details").textContent = listed(format, model && `${number(model.context)} tokens`, device);
    this.#onChange();
  }
}
