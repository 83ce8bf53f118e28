// The card that shows how far a load or a download is.

import { element, find, setText } from "./dom.js";
import { bytes, duration, listed } from "./wording.js";

/** @import { Progress } from "../package/src/types.js" */

export class ProgressCard {
  #bar = element("progress");
  #counts = element("span", { className: "fine" }, "Waiting");
  #node;
  #place;

  /**
   * @param {string} title
   * @param {"on the GPU" | "stored"} place where the weights go
   * @param {() => void} onCancel
   */
  constructor(title, place, onCancel) {
    const onclick = () => {
      onCancel();
      find("#draft").focus();
    };
    const cancel = element("button", { className: "outlined", onclick }, "Cancel");
    this.#bar.ariaLabel = title;
    this.#place = place;
    this.#node = element("div", { className: "card" }, element("strong", {}, title), cancel, this.#bar, this.#counts);
    find("#transfers").append(this.#node);
  }

  /** @param {Progress} progress */
  show({ loadedBytes, totalBytes, downloadedBytes, secondsLeft, rateLimitedUntil, isConnectionLost }) {
    if (totalBytes > 0) this.#bar.value = loadedBytes / totalBytes;
    const until = rateLimitedUntil !== null && new Date(rateLimitedUntil).toLocaleTimeString();
    const wait = until ? `the server limits requests; waiting until ${until}` : "";
    const counts = listed(
      totalBytes > 0 ? `${bytes(loadedBytes)} of ${bytes(totalBytes)} ${this.#place}` : "Reading the tokenizer",
      totalBytes > 0 && loadedBytes === totalBytes && this.#place === "on the GPU" && "compiling shaders",
      downloadedBytes > 0 && `${bytes(downloadedBytes)} downloaded`,
      isConnectionLost && "connection lost; trying again",
      wait || (secondsLeft !== null && `about ${duration(secondsLeft)} left`),
    );
    setText(this.#counts, counts);
  }

  remove() {
    this.#node.remove();
  }
}
