// The turns of the conversation that is open.

import { element, find, setText, updateChildren } from "./dom.js";
import { TurnView } from "./turn-view.js";
import { count } from "./wording.js";

/** @import { Chat } from "./chat.js" */
/** @import { TurnActions } from "./turn-view.js" */

/** A reader who is this close to the end is following it. */
const FOLLOWING_PIXELS = 48;

export class Transcript {
  #actions;
  #scroller = find("#scroller");
  /** @type {WeakMap<Chat, Map<string, TurnView>>} A view that is out of sight keeps its unsent edit. */
  #views = new WeakMap();
  #divider = element("p", { className: "divider fine" });
  /** @type {{ chat?: Chat, writing?: string }} */
  #shown = {};

  /** @param {TurnActions} actions */
  constructor(actions) {
    const showVersion = (/** @type {string} */ turn) => {
      const { title } = /** @type {HTMLElement} */ (document.activeElement);
      actions.showVersion(turn);
      // The arrow that was pressed has gone with its turn.
      if (this.#shown.chat) this.#viewOf(this.#shown.chat, turn).focusArrow(title);
    };
    this.#actions = { ...actions, showVersion };
  }

  /** @param {Chat} chat */
  show(chat) {
    const [scroller, { turns }, writing] = [this.#scroller, chat, chat.writing?.turn];
    const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PIXELS;
    const seen = turns.filter((turn) => !turn.isRefusal);
    const dropped = seen.at(-1)?.answer.dropped_turns ?? 0;
    const firstSeen = dropped > 0 ? turns.indexOf(seen[dropped]) : 0;
    /** @type {HTMLElement[]} */
    const nodes = turns.map((turn, index) => {
      const view = this.#viewOf(chat, turn.id);
      view.update(turn, turn.id === writing || turn.id === chat.writtenElsewhere);
      view.node.classList.toggle("dropped", index < firstSeen);
      return view.node;
    });
    if (firstSeen > 0) {
      const words = `The context is full, so the model no longer sees the ${count(2 * dropped, "message")} above.`;
      setText(this.#divider, words);
      nodes.splice(firstSeen, 0, this.#divider);
    }
    find("#transcript").classList.toggle("busy", Boolean(writing ?? chat.writtenElsewhere));
    updateChildren(find("#transcript"), nodes);
    const isNew = chat !== this.#shown.chat || (writing && writing !== this.#shown.writing);
    if (isFollowing || isNew) scroller.scrollTop = scroller.scrollHeight;
    this.#shown = { chat, writing };
  }

  /**
   * @param {Chat} chat
   * @param {string} turn
   */
  #viewOf(chat, turn) {
    const views = this.#views.get(chat) ?? new Map();
    /** @type {TurnView} */
    const view = views.get(turn) ?? new TurnView(this.#actions);
    this.#views.set(chat, views.set(turn, view));
    return view;
  }
}
