// The dialog's first step: which model?

import { catalogueId } from "../package/src/bindings.js";
import { catalogue, deleteCopy, inspectModel, listCopies, searchModels } from "../package/src/index.js";
import { candidateOf } from "./candidate.js";
import { element, find } from "./dom.js";
import { chooseFilesWith } from "./input.js";
import { noticeNode } from "./notices.js";
import { catalogueRow, copyRow, fileRow, foundRow } from "./picker-rows.js";
import { showPlan } from "./plan.js";
import { onNewsOf, tellOtherTabs } from "./tabs.js";

/** @import { CatalogueEntry, Copy, Inspection, ModelChoice, ModelSource } from "../package/src/types.js" */
/** @import { Downloads } from "./downloads.js" */
/** @import { Loader } from "./loader.js" */
/** @import { Preferences } from "./preferences.js" */

export class Picker {
  #dialog = find("#picker", "dialog");
  #status = find("#picker-status");
  #field = find("[name=source]", "input");
  #preferences;
  #loader;
  #downloads;
  #lookup = new AbortController();
  /** @type {Copy[]} */
  #copies = [];
  /** @type {Promise<CatalogueEntry[]>} It takes a second or so, and is kept until the GPU's memory is changed. */
  #catalogue = Promise.resolve([]);
  #catalogueMemory = 0;
  /** @type {Element | null} It had the focus before the second step. */
  #chosen = null;

  /**
   * @param {Preferences} preferences
   * @param {Loader} loader
   * @param {Downloads} downloads
   */
  constructor(preferences, loader, downloads) {
    this.#preferences = preferences;
    this.#loader = loader;
    this.#downloads = downloads;
    find("#named-model", "form").onsubmit = (event) => {
      event.preventDefault();
      const text = this.#field.value.trim();
      if (text.includes("/") || catalogueId(text)) this.#lookUp(text, text.replace(/\/+$/, ""));
      else this.#search(text);
    };
    chooseFilesWith(find("#open-folder"), find("#folder-input", "input"), (files) => {
      this.#lookUp(files, files[0]?.webkitRelativePath.split("/")[0] ?? "the folder");
    });
    chooseFilesWith(find("#open-gguf"), find("#gguf-input", "input"), (files) => {
      this.#lookUp(files, files[0]?.name ?? "the file");
    });
    const memory = find("#gpu-memory", "input");
    memory.oninput = () => {
      if (!memory.validity.valid) return;
      preferences.change({ gpuMemory: Math.round(memory.valueAsNumber * 1e9) });
      this.#listCatalogue();
    };
    memory.onchange = () => memory.reportValidity();
    find("#plan-back").onclick = () => {
      this.#showStep("choices");
      (this.#chosen instanceof HTMLElement && this.#chosen.isConnected ? this.#chosen : this.#field).focus();
    };
    this.#dialog.onclose = () => this.#dialog.open || this.#lookup.abort();
    onNewsOf("deletedCopy", (id) => {
      this.#stopFetching(id);
      this.refresh();
    });
  }

  async open() {
    find("#gpu-memory", "input").valueAsNumber = this.#preferences.values.gpuMemory / 1e9;
    this.#status.replaceChildren();
    this.#showStep("choices");
    this.#dialog.showModal();
    await this.refresh();
  }

  /** Lists the models again, since what is stored has changed. */
  async refresh() {
    if (this.#dialog.open) await this.#listCatalogue(this.#listCopies());
  }

  /** @param {"choices" | "plan"} step */
  #showStep(step) {
    this.#lookup.abort();
    find("#choices").hidden = step !== "choices";
    find("#plan").hidden = step !== "plan";
  }

  /** @type {(headline: string) => (error: unknown) => never[]} */
  #report = (headline) => (error) => {
    this.#status.replaceChildren(noticeNode(headline, error));
    return [];
  };

  /**
   * Says how far the furthest of these copies is.
   * @param {Copy[]} copies
   */
  #stateOf(copies) {
    if (copies.some(({ id }) => id === this.#loader.model?.copyId)) return "Loaded";
    if (copies.some(({ id }) => id === this.#loader.loadingCopy)) return "Loading";
    if (copies.some(({ isComplete }) => isComplete)) return "Stored";
    if (copies.some(({ id }) => this.#downloads.has(id))) return "Downloading";
    return copies.some(({ problem }) => !problem) ? "Partly stored" : "";
  }

  /** @param {string} name */
  #stateOfModel(name) {
    return this.#stateOf(this.#copies.filter((copy) => copy.name === name));
  }

  async #listCopies() {
    this.#copies = await listCopies().catch(this.#report("The stored models could not be listed."));
    const rows = this.#copies.map((copy) => {
      const actions = { choose: () => this.#lookUp(copy, copy.name), remove: () => this.#delete(copy) };
      return copyRow(copy, this.#stateOf([copy]), actions);
    });
    find("#copies-section").hidden = rows.length === 0;
    find("#copies").replaceChildren(...rows);
  }

  /** @param {Promise<void>} [copiesListed] */
  async #listCatalogue(copiesListed) {
    const [list, { gpuMemory }] = [find("#catalogue"), this.#preferences.values];
    if (gpuMemory !== this.#catalogueMemory) {
      [this.#catalogueMemory, list.ariaBusy] = [gpuMemory, "true"];
      this.#catalogue = catalogue({ gpuMemory }).catch((error) => {
        this.#catalogueMemory = 0;
        return this.#report("The catalogue could not be read.")(error);
      });
    }
    const asked = this.#catalogue;
    const [entries] = await Promise.all([asked, copiesListed]);
    if (asked !== this.#catalogue) return;
    list.ariaBusy = "false";
    entries.forEach((entry, index) => {
      // A row may be clicked while newer verdicts are on their way.
      const choose = async () => {
        const { id, inspection, downloadBytes } = (await this.#catalogue)[index] ?? entry;
        await this.#propose(id, inspection, downloadBytes).catch(this.#report(`${id} cannot be used.`));
      };
      const row = catalogueRow(entry, this.#stateOfModel(entry.id), choose);
      // A row that stays keeps the focus, and a click that has begun.
      if (list.children[index]) patchRow(list.children[index], row);
      else list.append(row);
    });
  }

  /** @param {Copy} copy */
  async #delete({ id, name }) {
    if (!confirm(`Delete ${name} from this browser?`)) return;
    this.#stopFetching(id);
    await deleteCopy(id).catch(this.#report(`${name} could not be deleted.`));
    tellOtherTabs("deletedCopy", id);
    if (this.#preferences.values.lastModel?.id === id) this.#preferences.change({ lastModel: null });
    this.#field.focus();
    await this.refresh();
  }

  /** @param {string} copyId */
  #stopFetching(copyId) {
    this.#downloads.cancel(copyId);
    if (this.#loader.loadingCopy === copyId) this.#loader.unload();
  }

  /**
   * Ends any earlier lookup.
   * @param {string} words that say what is being done
   */
  #begin(words) {
    this.#lookup.abort();
    this.#lookup = new AbortController();
    this.#status.replaceChildren(element("p", { className: "fine working" }, words));
    return { ...this.#preferences.access, signal: this.#lookup.signal };
  }

  /** @param {string} words */
  async #search(words) {
    const options = this.#begin(`Searching the hub for ${words}`);
    try {
      const rows = (await searchModels(words, options)).map((found) => {
        return foundRow(found, this.#stateOfModel(found.id), () => this.#lookUp(found.id, found.id));
      });
      const title = rows.length > 0 ? "On the hub" : `The hub has nothing for “${words}” that warpweft can run`;
      this.#status.replaceChildren(element("h3", {}, title), element("ul", {}, rows));
    } catch (error) {
      if (!options.signal.aborted) this.#report("The hub could not be searched.")(error);
    }
  }

  /**
   * @param {ModelSource} source
   * @param {string} name
   */
  async #lookUp(source, name) {
    const [listed, focused] = [[...this.#status.querySelectorAll("h3, ul")], document.activeElement];
    const options = this.#begin(`Looking at ${name}`);
    if (!focused?.isConnected) this.#field.focus();
    try {
      const inspection = await inspectModel(source, { ...options, gpuMemory: this.#preferences.values.gpuMemory });
      await this.#propose(source, inspection);
      // Back leads to the results that this came from.
      this.#status.replaceChildren(...listed);
      this.#chosen = focused;
    } catch (error) {
      if (options.signal.aborted) return;
      const { choices } = Object(error);
      if (choices && typeof source === "string") this.#listFiles(name, choices);
      else if (choices) this.#report(`${name} has several models. Use “Open a GGUF file” to pick one.`)(error);
      else this.#report(`${name} cannot be used.`)(error);
    }
  }

  /**
   * @param {string} repository
   * @param {ModelChoice[]} files
   */
  #listFiles(repository, files) {
    const { gpuMemory } = this.#preferences.values;
    const rows = files.map((file) => {
      return fileRow(file, this.#stateOfModel(file.name), gpuMemory, () => this.#lookUp(file.name, file.name));
    });
    this.#status.replaceChildren(element("h3", {}, `GGUF files for ${repository}`), element("ul", {}, rows));
  }

  /**
   * @param {ModelSource} source
   * @param {Inspection} inspection
   * @param {number} [downloadBytes] if the catalogue knows them
   */
  async #propose(source, inspection, downloadBytes) {
    const candidate = await candidateOf(source, inspection, { ...this.#preferences.access, copies: this.#copies });
    candidate.downloadBytes = downloadBytes ?? candidate.downloadBytes;
    if (find("#plan").hidden) this.#chosen = document.activeElement;
    this.#showStep("plan");
    showPlan(candidate, this.#preferences.values, (plan, action) => {
      this.#dialog.close();
      find("#draft").focus();
      // Else the browser may evict models and conversations when the disk fills up.
      navigator.storage?.persist();
      this.#preferences.change({ contexts: { [plan.name]: plan.context } });
      if (action === "load") this.#loader.load(plan);
      else if (this.#loader.loadingCopy !== plan.copyId) this.#downloads.add(plan);
    });
  }
}

/**
 * @param {Element} shown
 * @param {Element} wanted
 */
function patchRow(shown, wanted) {
  shown.className = wanted.className;
  shown.children[0].replaceChildren(...wanted.children[0].children);
}
