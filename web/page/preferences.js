// The settings, kept in step with browser storage and with the other tabs.

import { notify } from "./notices.js";
import { defaultSettings, loadSettings, saveSettings, withChanges } from "./store.js";
import { onNewsOf, tellOtherTabs } from "./tabs.js";

/** @import { Settings } from "./store.js" */

export class Preferences {
  values = defaultSettings();

  constructor() {
    onNewsOf("settings", () => this.restore());
  }

  /** The options with which the package reaches the hub. */
  get access() {
    return { hub: this.values.hub || undefined, token: this.values.token };
  }

  async restore() {
    try {
      this.#apply(await loadSettings());
    } catch (error) {
      notify("The settings could not be read.", error);
    }
  }

  /** @param {Partial<Settings>} changes */
  async change(changes) {
    this.#apply(withChanges(this.values, changes));
    try {
      await saveSettings(changes);
      tellOtherTabs("settings", null);
    } catch (error) {
      notify("The settings hold only until this tab is closed.", error);
    }
  }

  /** @param {Settings} values */
  #apply(values) {
    this.values = values;
    document.documentElement.dataset.theme = values.theme;
  }
}
