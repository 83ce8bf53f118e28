// One conversation in this tab: Rust's model of it, and the reply that is being written.

/** @import { Answer, Conversation, Question, ShownTurn } from "../package/src/bindings.js" */

/** @typedef {{ turn: string, answer: Answer, stopper: AbortController }} Writing */

export class Chat {
  /** @type {Writing | undefined} Its answer is ahead of the conversation's until `catchUp`. */
  writing;
  /** @type {string | undefined} The turn that another tab is answering. */
  writtenElsewhere;
  /** @type {ShownTurn[] | undefined} */
  #turns;
  #onEdit;

  /**
   * @param {Conversation} conversation
   * @param {(chat: Chat) => void} onEdit
   */
  constructor(conversation, onEdit) {
    this.conversation = conversation;
    this.summary = conversation.summary();
    this.#onEdit = onEdit;
  }

  /** The branch that is shown. Copying it out of Rust at every frame would be slow. */
  get turns() {
    const { writing } = this;
    this.#turns ??= this.conversation.branch();
    return this.#turns.map((turn) => (turn.id === writing?.turn ? { ...turn, answer: writing.answer } : turn));
  }

  /**
   * Makes a change, and has it shown and saved.
   * @template T
   * @param {(conversation: Conversation) => T} change
   */
  edit(change) {
    const result = change(this.conversation);
    this.refresh();
    this.#onEdit(this);
    return result;
  }

  /** @param {Question} draft */
  setDraft(draft) {
    this.conversation.setDraft(draft);
    this.summary = this.conversation.summary();
    this.#onEdit(this);
  }

  /** Call it when the conversation has changed. */
  refresh() {
    this.summary = this.conversation.summary();
    this.#turns = undefined;
  }

  /** Puts the reply so far into the conversation. If its turn has been deleted, the reply stops. */
  catchUp() {
    const { writing } = this;
    if (writing && !this.conversation.setAnswer(writing.turn, writing.answer)) writing.stopper.abort();
  }
}
