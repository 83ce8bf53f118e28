// Joins the parts of the page, and says what its main controls do.

import { Composer } from "./composer.js";
import { find } from "./dom.js";
import { Downloads } from "./downloads.js";
import { closeDrawer, setUpDrawer } from "./drawer.js";
import { showGpuCheck } from "./gpu-check.js";
import { History } from "./history.js";
import { chooseFilesWith, closeOnClickOutside } from "./input.js";
import { Loader } from "./loader.js";
import { Picker } from "./picker.js";
import { Preferences } from "./preferences.js";
import { ask } from "./reply.js";
import { editSettings } from "./settings-dialog.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

/** @import { Question } from "../package/src/bindings.js" */
/** @import { Chat } from "./chat.js" */

export class App {
  #preferences = new Preferences();
  #history = new History(() => this.#redraw());
  #downloads = new Downloads(this.#preferences, () => this.#picker.refresh());
  #loader = new Loader(this.#preferences, this.#downloads, () => this.#redraw());
  /** @type {Picker} */
  #picker = new Picker(this.#preferences, this.#loader, this.#downloads);
  #composer = new Composer(this.#loader, (question) => this.#ask(question));
  #transcript = new Transcript({
    askAgain: (question, insteadOf) => this.#ask(question, insteadOf),
    showVersion: (turn) => {
      this.#history.current.edit((conversation) => conversation.showVersion(turn));
      this.#draw();
    },
  });
  #sidebar = new Sidebar({ open: (chat) => this.#open(chat), remove: (chat) => this.#remove(chat) });
  /** @type {Set<Promise<void>>} */
  #replies = new Set();
  #frame = 0;

  async start() {
    await this.#preferences.restore();
    const chat = await this.#history.restore();
    find("#starting").remove();
    this.#open(chat);
    this.#listen();
    const { lastModel } = this.#preferences.values;
    if (lastModel) this.#loader.load({ ...lastModel, source: { id: lastModel.id }, copyId: lastModel.id });
  }

  /** Resolves once no reply is under way, and all is saved. */
  async finishWork() {
    while (this.#replies.size > 0) await Promise.all(this.#replies);
    await this.#history.save();
  }

  #listen() {
    setUpDrawer();
    document.querySelectorAll("dialog").forEach(closeOnClickOutside);
    find("#model").onclick = find("#welcome-model").onclick = () => this.#picker.open();
    find("#new-chat").onclick = () => this.#open();
    find("#export").onclick = () => this.#history.export(this.#history.current, "md");
    find("#export-json").onclick = () => this.#history.export(this.#history.current, "json");
    chooseFilesWith(find("#import"), find("#import-input", "input"), async (files) => {
      for (const file of files) this.#open((await this.#history.import(file)) ?? this.#history.current);
    });
    find("#check-gpu").onclick = showGpuCheck;
    find("#open-settings").onclick = () => {
      editSettings(this.#preferences, this.#history.current, this.#loader.model?.sampling ?? {});
    };
    for (const suggestion of find("#suggestions").querySelectorAll("button")) {
      suggestion.onclick = () => this.#composer.suggest(suggestion.textContent ?? "");
    }
  }

  #open(chat = this.#history.create(this.#preferences.values.system)) {
    this.#history.current = chat;
    closeDrawer();
    this.#draw();
    this.#composer.focus();
  }

  /** @param {Chat} chat */
  #remove(chat) {
    chat.edit((conversation) => conversation.clear());
    this.#history.save();
    this.#open(chat === this.#history.current ? undefined : this.#history.current);
  }

  /**
   * @param {Question} question
   * @param {string} [insteadOf] the turn that it is a version of
   * @returns {boolean} whether it was asked
   */
  #ask(question, insteadOf) {
    const chat = this.#history.current;
    if (chat.writing || chat.writtenElsewhere) {
      const advice = chat.writing ? "Wait for this reply, or stop it." : "Wait for the reply in the other tab.";
      this.#composer.explain(advice);
      return false;
    }
    if (!this.#loader.model && !this.#loader.isLoading) {
      this.#picker.open();
      return false;
    }
    const { sampling } = this.#preferences.values;
    const reply = ask(chat, { question, insteadOf, sampling }, this.#loader, () => this.#redraw()).then(async () => {
      await this.#history.save();
      this.#replies.delete(reply);
      this.#redraw();
    });
    this.#replies.add(reply);
    this.#open(chat);
    return true;
  }

  /** Tokens can come faster than frames. */
  #redraw() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { current, listed } = this.#history;
    const isEmpty = current.turns.length === 0;
    document.body.classList.toggle("replying", this.#replies.size > 0);
    document.body.classList.toggle("has-model", this.#loader.model !== undefined || this.#loader.isLoading);
    find("#welcome").hidden = !isEmpty;
    find("#export", "button").disabled = find("#export-json", "button").disabled = isEmpty;
    this.#sidebar.show(listed, current);
    this.#composer.show(current);
    this.#transcript.show(current);
  }
}
