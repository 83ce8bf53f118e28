// How one turn looks: its question, its reply, and the arrows to its other versions.

import { showAttachments } from "./attachments.js";
import { copyButton, element, iconButton, setText } from "./dom.js";
import { cancelOnEscape, submitOnEnter } from "./input.js";
import { MarkdownView } from "./markdown/view.js";
import { count, listed, number, shortName } from "./wording.js";

/** @import { Answer, Question, ShownTurn } from "../package/src/bindings.js" */

/**
 * @typedef {object} TurnActions
 * @property {(question: Question, insteadOf: string) => boolean} askAgain says whether the question was asked
 * @property {(turn: string) => void} showVersion
 */

export class TurnView {
  #actions;
  /** @type {ShownTurn} It is set by `update`, before anything is shown. */
  #turn = Object();
  #wasThinking = false;

  #question = element("article", { className: "question", ariaLabel: "Your message" });
  #edit = iconButton("edit", "Edit", () => this.#showEditor());
  #answer = new MarkdownView();
  #reasoning = new MarkdownView();
  #summary = element("summary");
  #fold = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  #remark = element("p", { className: "remark" });
  #previous = iconButton("left", "Previous version", () => this.#step(-1));
  #place = element("span", { className: "fine" });
  #next = iconButton("right", "Next version", () => this.#step(1));
  #versions = element("span", { className: "versions" }, this.#previous, this.#place, this.#next);
  #copy = copyButton("Copy", () => this.#turn.answer.text);
  #regenerate = iconButton("redo", "Regenerate", () => this.#actions.askAgain(this.#turn.question, this.#turn.id));
  #facts = element("span", { className: "fine" });
  #reply = element(
    "article",
    { className: "reply", ariaLabel: "Reply" },
    [this.#fold, this.#answer.node, this.#remark],
    element("div", { className: "actions" }, this.#versions, this.#copy, this.#regenerate, this.#facts),
  );
  node = element("div", {}, this.#question, this.#reply);

  /** @param {TurnActions} actions */
  constructor(actions) {
    this.#actions = actions;
    for (const control of [this.#edit, this.#versions, this.#regenerate]) control.classList.add("when-idle");
  }

  /**
   * @param {ShownTurn} turn
   * @param {boolean} isWritten whether its reply is under way
   */
  update(turn, isWritten) {
    const { id, answer, remark, versions } = (this.#turn = turn);
    if (!this.#question.hasChildNodes()) this.#showQuestion();
    const isThinking = isWritten && !answer.text;
    // It is open while the model thinks; between those two moments the user decides.
    if (isThinking !== this.#wasThinking) this.#fold.open = this.#wasThinking = isThinking;
    this.#fold.hidden = !answer.reasoning;
    setText(this.#summary, isThinking ? "Thinking" : "Reasoning");
    this.#reasoning.show(answer.reasoning);
    this.#answer.show(answer.text);
    this.#reply.ariaBusy = String(isWritten);
    setText(this.#remark, isWritten || !remark ? "" : `${remark.replace(/\.$/, "")}.`);

    const place = versions.indexOf(id) + 1;
    this.#versions.hidden = versions.length < 2;
    [this.#previous.disabled, this.#next.disabled] = [place === 1, place === versions.length];
    setText(this.#place, `${place} / ${versions.length}`);
    this.#copy.hidden = !answer.text;

    const isWaiting = isWritten && answer.tokens === 0;
    const wait = answer.model ? "Reading the prompt" : "Waiting for the model";
    this.#facts.classList.toggle("working", isWaiting);
    setText(this.#facts, isWaiting ? wait : factsOf(answer));
  }

  /** @param {string} title of the arrow to prefer */
  focusArrow(title) {
    const arrows = [this.#previous, this.#next].filter((arrow) => !arrow.disabled);
    (arrows.find((arrow) => arrow.title === title) ?? arrows[0])?.focus();
  }

  /** @param {number} distance */
  #step(distance) {
    const { id, versions } = this.#turn;
    this.#actions.showVersion(versions[versions.indexOf(id) + distance]);
  }

  #showQuestion() {
    const { text, files } = this.#turn.question;
    const copy = copyButton("Copy", () => text);
    this.#question.replaceChildren(
      showAttachments(element("div", { className: "chips" }), files),
      element("p", { className: "bubble", dir: "auto", hidden: !text }, text),
      element("div", { className: "actions" }, copy, this.#edit),
    );
  }

  #showEditor() {
    const files = [...this.#turn.question.files];
    const field = element("textarea", { value: this.#turn.question.text, dir: "auto", ariaLabel: "Edited message" });
    const cancel = () => {
      this.#showQuestion();
      this.#edit.focus();
    };
    const buttons = [
      element("button", { type: "button", className: "outlined", onclick: cancel }, "Cancel"),
      element("button", { className: "primary" }, "Resend"),
    ];
    const form = element(
      "form",
      { className: "card" },
      showAttachments(element("div", { className: "chips" }), files, () => field.focus()),
      field,
      element("div", { className: "row end" }, buttons),
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!field.value.trim() && files.length === 0) return;
      if (this.#actions.askAgain({ text: field.value, files }, this.#turn.id)) this.#showQuestion();
    };
    submitOnEnter(field);
    cancelOnEscape(form, cancel);
    this.#question.replaceChildren(form);
    field.focus();
  }
}

/** @param {Answer} answer */
function factsOf({ model, tokens, tokens_per_second: rate, prompt_tokens: prompt, cached_tokens: cached }) {
  return listed(
    shortName(model),
    tokens > 0 && count(tokens, "token") + (rate ? ` at ${rate.toFixed(1)} a second` : ""),
    cached ? `${number(cached)} of the prompt's ${number(prompt)} were cached` : null,
  );
}
