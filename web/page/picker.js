// The dialog's first step: which model?

import { catalogue, deleteCopy, inspectModel, listCopies } from "../package/src/index.js";
import { element, find, iconButton } from "./dom.js";
import { noticeNode } from "./notices.js";
import { showPlan } from "./plan.js";
import { QUANT_NAMES, bytes, listed } from "./wording.js";

/** @import { CatalogueEntry, Copy, ModelChoice, ModelSource } from "../package/src/types.js" */
/** @import { Loader } from "./loader.js" */
/** @import { Candidate } from "./plan.js" */
/** @import { Preferences } from "./preferences.js" */

export class Picker {
  #dialog = find("#picker", "dialog");
  #status = find("#picker-status");
  #preferences;
  #loader;
  #lookup = new AbortController();

  /**
   * @param {Preferences} preferences
   * @param {Loader} loader
   */
  constructor(preferences, loader) {
    this.#preferences = preferences;
    this.#loader = loader;
    const [form, folder] = [find("#named-model", "form"), find("#folder-input", "input")];
    form.onsubmit = (event) => {
      event.preventDefault();
      const source = form.source.value.trim();
      this.#lookUp(source, source.replace(/\/+$/, ""));
    };
    find("#open-folder").onclick = () => folder.click();
    folder.onchange = () => {
      const files = [...(folder.files ?? [])];
      folder.value = "";
      this.#lookUp(files, files[0]?.webkitRelativePath.split("/")[0] ?? "the folder");
    };
    const gguf = find("#gguf-input", "input");
    find("#open-gguf").onclick = () => gguf.click();
    gguf.onchange = () => {
      const files = [...(gguf.files ?? [])];
      gguf.value = "";
      this.#lookUp(files, files[0]?.name ?? "the file");
    };
    const memory = find("#gpu-memory", "input");
    memory.onchange = () => {
      if (!memory.reportValidity()) return;
      preferences.change({ gpuMemory: Math.round(memory.valueAsNumber * 1e9) });
      this.#listCatalogue();
    };
    find("#plan-back").onclick = () => this.#showStep("choices");
    this.#dialog.onclose = () => this.#lookup.abort();
  }

  open() {
    find("#gpu-memory", "input").valueAsNumber = this.#preferences.values.gpuMemory / 1e9;
    this.#showStep("choices");
    this.#dialog.showModal();
    this.#listCopies();
    this.#listCatalogue();
  }

  /** @param {"choices" | "plan"} step */
  #showStep(step) {
    this.#lookup.abort();
    this.#status.replaceChildren();
    find("#choices").hidden = step !== "choices";
    find("#plan").hidden = step !== "plan";
  }

  /** @type {(headline: string) => (error: unknown) => never[]} */
  #report = (headline) => (error) => {
    this.#status.replaceChildren(noticeNode(headline, error));
    return [];
  };

  async #listCopies() {
    const copies = await listCopies().catch(this.#report("The stored models could not be listed."));
    find("#copies-section").hidden = copies.length === 0;
    find("#copies").replaceChildren(...copies.map((copy) => this.#copyRow(copy)));
  }

  async #listCatalogue() {
    const { gpuMemory } = this.#preferences.values;
    const entries = await catalogue({ gpuMemory }).catch(this.#report("The catalogue could not be read."));
    find("#catalogue").replaceChildren(...entries.map((entry) => this.#catalogueRow(entry)));
  }

  /** @param {Copy} copy */
  #copyRow(copy) {
    const { id, name, quant, isComplete, problem } = copy;
    const facts = listed(QUANT_NAMES[quant], bytes(copy.bytes), !isComplete && "incomplete; choose it to go on");
    const isLoaded = id === this.#loader.model?.copyId;
    const choose = choice(name, problem ?? facts, isLoaded ? "Loaded" : "", () => this.#lookUp(copy, name, copy));
    choose.disabled = problem !== null;
    const remove = iconButton("trash", `Delete ${name}`, async () => {
      if (!confirm(`Delete ${name} from this browser?`)) return;
      await deleteCopy(id).catch(this.#report(`${name} could not be deleted.`));
      if (this.#preferences.values.lastModel?.id === id) this.#preferences.change({ lastModel: null });
      this.#listCopies();
    });
    return element("li", {}, choose, remove);
  }

  /** @param {CatalogueEntry} entry */
  #catalogueRow({ id, name, about, downloadBytes, tried, inspection }) {
    const { proposal } = inspection;
    const verdict = proposal ? `Fits in ${QUANT_NAMES[proposal.quant]}` : "Too large";
    const facts = listed(`${bytes(downloadBytes)} download`, !tried && "not yet tried", about);
    const candidate = { source: id, name: id, inspection, downloadBytes };
    const row = element(
      "li",
      {},
      choice(name, facts, verdict, () => this.#propose(candidate)),
    );
    row.classList.toggle("too-large", !proposal);
    return row;
  }

  /**
   * @param {ModelSource} source
   * @param {string} name
   * @param {Copy} [copy]
   */
  async #lookUp(source, name, copy) {
    this.#lookup.abort();
    const { signal } = (this.#lookup = new AbortController());
    this.#status.replaceChildren(element("p", { className: "fine working" }, `Looking at ${name}`));
    try {
      const { gpuMemory, hub } = this.#preferences.values;
      const inspection = await inspectModel(source, { gpuMemory, hub: hub || undefined, signal });
      const downloadBytes = typeof source === "string" ? inspection.formats[0].weightBytes : 0;
      this.#propose({ source, name, inspection, downloadBytes, fixedQuant: copy?.quant });
    } catch (error) {
      if (signal.aborted) return;
      const { choices } = Object(error);
      if (choices && typeof source === "string") this.#listFiles(name, choices);
      else if (choices) this.#report(`${name} has several models. Use “Open a GGUF file” to pick one.`)(error);
      else this.#report(`${name} cannot be used.`)(error);
    }
  }

  /**
   * @param {string} repository
   * @param {ModelChoice[]} choices
   */
  #listFiles(repository, choices) {
    const rows = choices.map(({ name, bytes: size, isSupported, isProposed }) => {
      const isTooLarge = size > this.#preferences.values.gpuMemory;
      const verdict = isProposed ? "Proposed" : !isSupported ? "Not supported" : isTooLarge ? "Too large" : "";
      const tag = name.slice(name.lastIndexOf(":") + 1);
      const button = choice(tag, `${bytes(size)} download`, verdict, () => this.#lookUp(name, name));
      button.disabled = !isSupported;
      return element("li", {}, button);
    });
    this.#status.replaceChildren(element("h3", {}, `GGUF files for ${repository}`), element("ul", {}, ...rows));
  }

  /** @param {Candidate} candidate */
  #propose(candidate) {
    this.#showStep("plan");
    showPlan(candidate, this.#preferences.values.gpuMemory, (plan) => {
      this.#dialog.close();
      // Else the browser may evict models and conversations when the disk fills up.
      navigator.storage?.persist();
      this.#loader.load(plan);
    });
  }
}

/**
 * @param {string} name
 * @param {string} facts
 * @param {string} badge
 * @param {() => void} onclick
 */
function choice(name, facts, badge, onclick) {
  const text = element("span", {}, element("strong", {}, name), element("span", { className: "fine" }, facts));
  return element(
    "button",
    { className: "choice", onclick },
    text,
    badge && element("span", { className: "badge" }, badge),
  );
}
