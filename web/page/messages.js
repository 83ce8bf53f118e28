// How one message looks.

import { showAttachments } from "./attachments.js";
import { copyButton, element, iconButton, submitOnEnter } from "./dom.js";
import { MarkdownView } from "./markdown/view.js";
import { count, listed, number, shortName } from "./wording.js";

/** @import { Question, Reply } from "./conversation.js" */

/** @type {Partial<Record<NonNullable<Reply["ending"]>, string>>} */
const ENDINGS = {
  length: "cut short by the limit or the context",
  stopped: "stopped",
  failed: "cut short by an error",
};

export class QuestionView {
  node = element("article", { className: "question" });
  #question;
  #onResend;

  /**
   * @param {Question} question
   * @param {(edited: Question) => void} onResend
   */
  constructor(question, onResend) {
    this.#question = question;
    this.#onResend = onResend;
    this.#read();
  }

  /** A question never changes. */
  update() {}

  #read() {
    const { content, files } = this.#question;
    const edit = iconButton("edit", "Edit", () => this.#edit());
    edit.classList.add("when-idle");
    this.node.replaceChildren(
      showAttachments(element("div", { className: "chips" }), files),
      element("p", { className: "bubble", dir: "auto", hidden: !content }, content),
      element("div", { className: "actions" }, copyButton("Copy", content), edit),
    );
  }

  #edit() {
    const files = [...this.#question.files];
    const text = element("textarea", { value: this.#question.content, dir: "auto", ariaLabel: "Edited message" });
    const cancel = element("button", { type: "button", className: "outlined", onclick: () => this.#read() }, "Cancel");
    const form = element(
      "form",
      { className: "card" },
      showAttachments(element("div", { className: "chips" }), files, () => text.focus()),
      text,
      element("div", { className: "row end" }, cancel, element("button", { className: "primary when-idle" }, "Resend")),
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      if (text.value.trim() || files.length > 0) this.#onResend({ role: "user", content: text.value, files });
    };
    submitOnEnter(text);
    this.node.replaceChildren(form);
    text.focus();
  }
}

export class ReplyView {
  #reply;
  #onRegenerate;
  #answer = new MarkdownView();
  #reasoning = new MarkdownView();
  #summary = element("summary");
  #fold = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  #facts = element("span", { className: "fine" });
  #actions = element("div", { className: "actions" }, this.#facts);
  #wasThinking = false;
  #hasButtons = false;
  node = element("article", { className: "reply" }, this.#fold, this.#answer.node, this.#actions);

  /**
   * @param {Reply} reply
   * @param {() => void} onRegenerate
   */
  constructor(reply, onRegenerate) {
    this.#reply = reply;
    this.#onRegenerate = onRegenerate;
  }

  update() {
    const { content, reasoning, ending, tokens } = this.#reply;
    const isThinking = !ending && !content;
    // It is open while the model thinks; between those two moments the user decides.
    if (isThinking !== this.#wasThinking) this.#fold.open = this.#wasThinking = isThinking;
    this.#fold.hidden = !reasoning;
    this.#summary.textContent = isThinking ? "Thinking" : "Reasoning";
    this.#reasoning.show(reasoning);
    this.#answer.show(content);
    this.node.ariaBusy = String(!ending);

    const isReading = !ending && tokens === 0;
    this.#facts.classList.toggle("working", isReading);
    this.#facts.textContent = isReading ? "Reading the prompt" : factsOf(this.#reply);
    if (ending && !this.#hasButtons) {
      const regenerate = iconButton("redo", "Regenerate", this.#onRegenerate);
      regenerate.classList.add("when-idle");
      this.#actions.prepend(copyButton("Copy", content), regenerate);
      this.#hasButtons = true;
    }
  }
}

/** @param {Reply} reply */
function factsOf({ model, tokens, tokensPerSecond, promptTokens, cachedTokens, ending }) {
  return listed(
    shortName(model),
    count(tokens, "token") + (tokensPerSecond > 0 ? ` at ${tokensPerSecond.toFixed(1)} a second` : ""),
    cachedTokens > 0 && `${number(cachedTokens)} of the prompt's ${number(promptTokens)} were cached`,
    ending && ENDINGS[ending],
  );
}
