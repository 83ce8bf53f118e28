// The settings, and their dialog.

import { find } from "./dom.js";
import { notify } from "./notices.js";
import { defaultSettings, loadSettings, saveSettings } from "./store.js";

/** @import { Sampling } from "../package/src/types.js" */
/** @import { Settings } from "./store.js" */

export class Preferences {
  values = defaultSettings();

  async restore() {
    try {
      this.#apply(await loadSettings());
    } catch (error) {
      notify("The settings could not be read.", error);
    }
  }

  /** @param {Partial<Settings>} changes */
  change(changes) {
    this.#apply(changes);
    return saveSettings(changes).catch((error) => notify("The settings hold only until this tab is closed.", error));
  }

  /**
   * Opens the dialog.
   * @param {string} system the current conversation's prompt
   * @param {Sampling} recommended by the model
   * @param {() => void} onSaved
   */
  edit(system, recommended, onSaved) {
    const [dialog, form] = [find("#settings", "dialog"), find("#settings-form", "form")];
    const numbers = [...find("#sampling").querySelectorAll("input")];
    for (const input of numbers) {
      const key = /** @type {keyof Sampling} */ (input.name);
      input.value = String(this.values.sampling[key] ?? "");
      input.placeholder = String(recommended[key] ?? "");
    }
    [form.system.value, form.theme.value, form.hub.value] = [system, this.values.theme, this.values.hub];
    form.onsubmit = (event) => {
      event.preventDefault();
      const sampling = Object.fromEntries(numbers.filter((it) => it.value).map((it) => [it.name, it.valueAsNumber]));
      this.change({ system: form.system.value, theme: form.theme.value, hub: form.hub.value, sampling });
      dialog.close();
      onSaved();
    };
    dialog.showModal();
  }

  /** @param {Partial<Settings>} changes */
  #apply(changes) {
    Object.assign(this.values, changes);
    document.documentElement.dataset.theme = this.values.theme;
  }
}
