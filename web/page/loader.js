// The model that the page has, and the progress of loading one.

import { loadModel } from "../package/src/index.js";
import { find } from "./dom.js";
import { notify } from "./notices.js";
import { QUANT_NAMES, bytes, duration, listed, number, shortName } from "./wording.js";

/** @import { Model, ModelSource, Progress, Quant } from "../package/src/types.js" */
/** @import { Preferences } from "./preferences.js" */

/** @typedef {{ source: ModelSource, name: string, quant: Quant, context: number }} Plan */

export class Loader {
  /** @type {Model | undefined} */
  model;
  #preferences;
  #onChange;
  /** @type {Plan | undefined} */
  #plan;
  /** @type {AbortController | undefined} */
  #loading;
  /** @type {HTMLElement | undefined} */
  #failure;

  /**
   * @param {Preferences} preferences
   * @param {() => void} onChange
   */
  constructor(preferences, onChange) {
    this.#preferences = preferences;
    this.#onChange = onChange;
    find("#cancel-load").onclick = () => this.unload();
  }

  get isLoading() {
    return this.#loading !== undefined;
  }

  /** @param {Plan} plan */
  async load(plan) {
    this.unload();
    const { signal } = (this.#loading = new AbortController());
    const { source, name, quant, context } = (this.#plan = plan);
    this.#show();
    try {
      const hub = this.#preferences.values.hub || undefined;
      const onWarning = (/** @type {Error} */ warning) => notify(`${name} is loaded without keeping a copy.`, warning);
      const model = await loadModel(source, { quant, context, hub, signal, onWarning, onProgress: showProgress });
      this.model = model;
      if (model.copyId) this.#plan = { ...plan, source: { id: model.copyId } };
      await this.#preferences.change({ lastModel: model.copyId ? { id: model.copyId, name, quant, context } : null });
    } catch (error) {
      if (!signal.aborted) this.#offerAgain(`${name} could not be loaded.`, error);
    }
    // Another load may have begun.
    if (signal.aborted) return;
    this.#loading = undefined;
    this.#show();
  }

  /** Also cancels a load. */
  unload() {
    this.#loading?.abort();
    this.model?.unload();
    this.#failure?.remove();
    this.#loading = this.model = undefined;
    this.#show();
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
    find("#loading").hidden = !this.#loading;
    find("#loading-name").textContent = `Loading ${plan?.name}`;
    showProgress({ loadedBytes: 0, totalBytes: 0, downloadedBytes: 0, secondsLeft: null, rateLimitedUntil: null });
    this.#onChange();
  }
}

/** @param {Progress} progress */
function showProgress({ loadedBytes, totalBytes, downloadedBytes, secondsLeft, rateLimitedUntil }) {
  const bar = find("#loading-bar", "progress");
  if (totalBytes > 0) bar.value = loadedBytes / totalBytes;
  else bar.removeAttribute("value");
  find("#loading-counts").textContent = listed(
    totalBytes > 0 ? `${bytes(loadedBytes)} of ${bytes(totalBytes)} on the GPU` : "Reading the tokenizer",
    totalBytes > 0 && loadedBytes === totalBytes && "compiling shaders",
    downloadedBytes > 0 && `${bytes(downloadedBytes)} downloaded`,
    rateLimitedUntil !== null
      ? `the server limits requests; waiting until ${new Date(rateLimitedUntil).toLocaleTimeString()}`
      : secondsLeft !== null && `about ${duration(secondsLeft)} left`,
  );
}
