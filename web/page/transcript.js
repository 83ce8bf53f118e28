// The messages of the conversation that is open.

import { element, find, updateChildren } from "./dom.js";
import { QuestionView, ReplyView } from "./messages.js";
import { count } from "./wording.js";

/** @import { Conversation, Message, Question } from "./conversation.js" */

/**
 * @typedef {object} Actions
 * @property {(original: Question, edited: Question) => void} resend
 * @property {(last: Message) => void} answerAgain replaces a reply, or answers a question that has none
 */

/** A reader who is this close to the end is following it. */
const FOLLOWING_PIXELS = 48;

export class Transcript {
  #actions;
  #scroller = find("#scroller");
  /** @type {WeakMap<Message, QuestionView | ReplyView>} */
  #views = new WeakMap();
  #divider = element("p", { className: "divider fine" });
  #retry = element("button", { className: "outlined when-idle" }, "Get a reply");
  /** @type {Message | undefined} */
  #lastShown;

  /** @param {Actions} actions */
  constructor(actions) {
    this.#actions = actions;
  }

  /** @param {Conversation} conversation */
  show({ messages }) {
    const [scroller, last] = [this.#scroller, messages.at(-1)];
    const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PIXELS;
    const dropped = messages.findLast((message) => message.role === "assistant")?.dropped ?? 0;
    /** @type {HTMLElement[]} */
    const nodes = messages.map((message, index) => {
      const view = this.#viewOf(message);
      view.update();
      view.node.classList.toggle("dropped", index < dropped);
      return view.node;
    });
    if (dropped > 0) {
      this.#divider.textContent = `The context is full, so the model no longer sees the ${count(dropped, "message")} above.`;
      nodes.splice(dropped, 0, this.#divider);
    }
    if (last?.role === "user") {
      this.#retry.onclick = () => this.#actions.answerAgain(last);
      nodes.push(this.#retry);
    }
    updateChildren(find("#transcript"), nodes);
    if (isFollowing || last !== this.#lastShown) scroller.scrollTop = scroller.scrollHeight;
    this.#lastShown = last;
  }

  /** @param {Message} message */
  #viewOf(message) {
    const { resend, answerAgain } = this.#actions;
    const view =
      this.#views.get(message) ??
      (message.role === "user"
        ? new QuestionView(message, (edited) => resend(message, edited))
        : new ReplyView(message, () => answerAgain(message)));
    this.#views.set(message, view);
    return view;
  }
}
