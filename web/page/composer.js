// The box in which a message is written. What it holds is the draft of the conversation that is open.

import { readAttachment, showAttachments } from "./attachments.js";
import { find, setText } from "./dom.js";
import { chooseFilesWith, submitOnEnter } from "./input.js";
import { notify } from "./notices.js";
import { requestFor } from "./reply.js";
import { number } from "./wording.js";

/** @import { Attachment, Question, Summary } from "../package/src/bindings.js" */
/** @import { Model } from "../package/src/types.js" */
/** @import { Chat } from "./chat.js" */
/** @import { Loader } from "./loader.js" */

/** The draft is measured once typing has paused for so long. */
const MEASURE_MS = 250;

export class Composer {
  #field = find("#draft", "textarea");
  /** @type {Attachment[]} */
  #files = [];
  /** @type {Chat} It is set by `show`, before anything can be typed. */
  #chat = Object();
  /** @type {{ summary?: Summary, model?: Model }} A chat gets a new summary with every change. */
  #shown = {};
  #loader;
  #timer = 0;
  /** Why the draft does not fit, and why it was last not sent. */
  #reasons = { tooLong: "", busy: "" };

  /**
   * @param {Loader} loader
   * @param {(question: Question) => boolean} send says whether it took the message
   */
  constructor(loader, send) {
    this.#loader = loader;
    submitOnEnter(this.#field);
    this.#field.oninput = () => this.#keepDraft();
    find("#composer", "form").onsubmit = (event) => {
      event.preventDefault();
      const question = this.#draft;
      if ((!question.text.trim() && question.files.length === 0) || this.#reasons.tooLong) return;
      if (!send(question)) return;
      this.#fill({ text: "", files: [] });
      this.#keepDraft();
    };
    find("#stop").onclick = () => {
      this.#chat.writing?.stopper.abort();
      this.focus();
    };
    chooseFilesWith(find("#attach"), find("#attach-input", "input"), (files) => this.#attach(files));
    this.#acceptDrops();
  }

  get #draft() {
    return { text: this.#field.value.toWellFormed(), files: this.#files };
  }

  focus() {
    this.#field.focus();
  }

  /** @param {string} text */
  suggest(text) {
    this.#field.value ||= text;
    this.#keepDraft();
    this.focus();
  }

  /** @param {string} reason why nothing can be sent until the reply is done */
  explain(reason) {
    this.#reasons.busy = reason;
    this.#showReason();
  }

  /** @param {Chat} chat */
  show(chat) {
    const { model } = this.#loader;
    if (chat !== this.#chat || !(chat.writing || chat.writtenElsewhere)) this.#reasons.busy = "";
    this.#chat = chat;
    if (chat.summary !== this.#shown.summary) {
      const draft = chat.conversation.draft();
      if (JSON.stringify(draft) !== JSON.stringify(this.#draft)) this.#fill(draft);
    }
    if (model !== this.#shown.model) this.#measureSoon();
    this.#shown = { summary: chat.summary, model };
    this.#showReason();

    const isReplying = chat.writing !== undefined;
    if (!isReplying && document.activeElement === find("#stop")) this.focus();
    [find("#send").hidden, find("#stop").hidden] = [isReplying, !isReplying];
    const [context, last] = [find("#context"), chat.turns.findLast((turn) => turn.answer.prompt_tokens > 0)?.answer];
    context.hidden = !model || !last;
    if (!model || !last) return;
    const used = last.prompt_tokens + last.tokens;
    Object.assign(context.children[0], { max: model.context, high: 0.75 * model.context, value: used });
    context.children[1].textContent = `${number(used)} of ${number(model.context)} tokens`;
  }

  /** @param {Question} draft */
  #fill({ text, files }) {
    [this.#field.value, this.#files] = [text, files];
    showAttachments(find("#attachments"), files, () => {
      this.#keepDraft();
      this.focus();
    });
    this.#measureSoon();
  }

  #keepDraft() {
    this.#chat.setDraft(this.#draft);
    this.#shown.summary = this.#chat.summary;
    this.#measureSoon();
  }

  #measureSoon() {
    clearTimeout(this.#timer);
    this.#reasons.tooLong = "";
    const timer = (this.#timer = window.setTimeout(async () => {
      const reason = await this.#whyTooLong();
      if (timer !== this.#timer) return;
      this.#reasons.tooLong = reason;
      this.#showReason();
    }, MEASURE_MS));
  }

  /** Old turns give way to a new one, so only the system prompt counts beside the draft. */
  async #whyTooLong() {
    const { model } = this.#loader;
    if (!model || (!this.#field.value && this.#files.length === 0)) return "";
    const request = requestFor(this.#chat, this.#draft);
    request.messages = request.messages.filter(({ role }, index, all) => role === "system" || index === all.length - 1);
    const tokens = await model.countTokens(request).catch(({ code }) => (code === "too-long" ? Infinity : 0));
    if (tokens < model.context) return "";
    const size = Number.isFinite(tokens) ? `takes ${number(tokens)} tokens` : "is far too long";
    const advice = "Shorten it, or load the model with a longer context.";
    return `This message will not fit: it ${size}, and the context holds ${number(model.context)}. ${advice}`;
  }

  #showReason() {
    setText(find("#send-reason"), this.#reasons.busy || this.#reasons.tooLong);
    find("#send").ariaDisabled = String(Boolean(this.#reasons.tooLong));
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
    // Another conversation may be open by the time that a file has been read.
    const chat = this.#chat;
    for (const file of files) {
      try {
        const attachment = await readAttachment(file, this.#loader.model);
        const draft = chat.conversation.draft();
        chat.setDraft({ ...draft, files: [...draft.files, attachment] });
        this.show(this.#chat);
      } catch (error) {
        notify(`${file.name} was not attached.`, error);
      }
    }
  }
}
