// The dialog of the settings.

import { find } from "./dom.js";

/** @import { Sampling } from "../package/src/types.js" */
/** @import { Chat } from "./chat.js" */
/** @import { Preferences } from "./preferences.js" */
/** @import { Settings } from "./store.js" */

const TEXT_FIELDS = /** @type {const} */ (["system", "theme", "hub", "token"]);

/**
 * Opens the dialog. However it is closed, the fields that were changed are saved, and no others.
 * @param {Preferences} preferences
 * @param {Chat} chat whose system prompt is shown
 * @param {Sampling} recommended by the model
 */
export function editSettings(preferences, chat, recommended) {
  const [dialog, form] = [find("#settings", "dialog"), find("#settings-form", "form")];
  const style = chat.conversation.style();
  const shown = { ...preferences.values, system: style.system_prompt };
  const numbers = [...find("#sampling").querySelectorAll("input")];
  for (const input of numbers) {
    const key = /** @type {keyof Sampling} */ (input.name);
    input.value = String(shown.sampling[key] ?? "");
    input.placeholder = String(recommended[key] ?? "");
  }
  for (const name of TEXT_FIELDS) form[name].value = shown[name];
  form.reasons.checked = style.reasons;

  const before = new FormData(form);
  const isChanged = (/** @type {HTMLInputElement} */ field) => {
    return new FormData(form).get(field.name) !== before.get(field.name) && field.validity.valid;
  };
  const save = () => {
    dialog.onclose = null;
    const sampling = numbers.filter(isChanged).map((it) => [it.name, it.value ? it.valueAsNumber : undefined]);
    /** @type {Partial<Settings>} */
    const changes = { sampling: Object.fromEntries(sampling) };
    for (const name of TEXT_FIELDS) if (isChanged(form[name])) changes[name] = form[name].value;
    preferences.change(changes);
    const restyled = {
      ...(isChanged(form.system) && { system_prompt: form.system.value }),
      ...(isChanged(form.reasons) && { reasons: form.reasons.checked }),
    };
    chat.edit((conversation) => conversation.setStyle({ ...conversation.style(), ...restyled }));
  };
  // The dialog's `close` event comes later, when the next message may have been sent.
  form.onsubmit = dialog.onclose = save;
  dialog.showModal();
}
