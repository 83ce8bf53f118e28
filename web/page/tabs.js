// Tells the page's other tabs what has changed in browser storage.

/**
 * @typedef {object} News
 * @property {{ id: string, writing?: string }} conversation It was saved, perhaps while that turn is being answered.
 * @property {null} settings
 * @property {string} deletedCopy
 */

const channel = new BroadcastChannel("warpweft-chat");

/**
 * @template {keyof News} Subject
 * @param {Subject} subject
 * @param {News[Subject]} detail
 */
export function tellOtherTabs(subject, detail) {
  channel.postMessage({ subject, detail });
}

/**
 * @template {keyof News} Subject
 * @param {Subject} subject
 * @param {(detail: News[Subject]) => void} listener
 */
export function onNewsOf(subject, listener) {
  channel.addEventListener("message", ({ data }) => data.subject === subject && listener(data.detail));
}
