// Gives the text of one PDF, or else the rest of a sentence that says what is wrong with it.

import init, { damaged, pdfText } from "./pdf-module.js";

/** @param {MessageEvent<Uint8Array>} message */
self.onmessage = async ({ data }) => {
  try {
    await init();
  } catch (error) {
    return reportError(error);
  }
  // After a trap the module can no longer be called.
  const ifTrapped = damaged();
  try {
    postMessage({ text: pdfText(data) });
  } catch (thrown) {
    postMessage({ problem: typeof thrown === "string" ? thrown : ifTrapped });
  }
};
