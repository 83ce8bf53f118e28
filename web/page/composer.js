// The box in which a message is written.

import { readAttachment, showAttachments } from "./attachments.js";
import { find, submitOnEnter } from "./dom.js";
import { notify } from "./notices.js";
import { number } from "./wording.js";

/** @import { Attachment, Question } from "./conversation.js" */
/** @import { Loader } from "./loader.js" */

export class Composer {
  #draft = find("#draft", "textarea");
  /** @type {Attachment[]} */
  #files = [];
  #loader;

  /**
   * @param {Loader} loader
   * @param {{ send: (question: Question) => boolean, stop: () => void }} actions `send` says whether it took the message
   */
  constructor(loader, { send, stop }) {
    this.#loader = loader;
    submitOnEnter(this.#draft);
    find("#composer", "form").onsubmit = (event) => {
      event.preventDefault();
      const content = this.#draft.value;
      if (!content.trim() && this.#files.length === 0) return;
      if (!send({ role: "user", content, files: this.#files })) return;
      [this.#draft.value, this.#files] = ["", []];
      this.#showFiles();
    };
    find("#stop").onclick = stop;

    const input = find("#attach-input", "input");
    find("#attach").onclick = () => input.click();
    input.onchange = () => {
      this.#attach([...(input.files ?? [])]);
      input.value = "";
    };
    this.#acceptDrops();
  }

  /** @param {string} [text] */
  focus(text) {
    this.#draft.value ||= text ?? "";
    this.#draft.focus();
  }

  /**
   * @param {boolean} isReplying
   * @param {number} usedTokens
   */
  show(isReplying, usedTokens) {
    const [send, context, { model, isLoading }] = [find("#send", "button"), find("#context"), this.#loader];
    [send.hidden, send.disabled, find("#stop").hidden] = [isReplying, isLoading, !isReplying];
    context.hidden = !model || usedTokens === 0;
    if (!model) return;
    Object.assign(context.children[0], { max: model.context, high: 0.75 * model.context, value: usedTokens });
    context.children[1].textContent = `${number(usedTokens)} of ${number(model.context)} tokens`;
  }

  #acceptDrops() {
    const highlight = (/** @type {boolean} */ isOn) => find("#composer").classList.toggle("dropping", isOn);
    document.ondragover = (event) => {
      if (highlight(Boolean(event.dataTransfer?.types.includes("Files")))) event.preventDefault();
    };
    document.ondragleave = () => void highlight(false);
    document.ondrop = (event) => {
      highlight(false);
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    };
  }

  /** @param {File[]} files */
  async #attach(files) {
    for (const file of files) {
      try {
        const { model } = this.#loader;
        if (!model) throw new Error("load a model first, so that the file's tokens can be counted");
        const attachment = await readAttachment(file, model);
        this.#files.push(attachment);
        this.#showFiles();
      } catch (error) {
        notify(`${file.name} was not attached.`, error);
      }
    }
  }

  #showFiles() {
    showAttachments(find("#attachments"), this.#files, () => this.focus());
  }
}
