// The page's state, and what the user can do to it.

import { Composer } from "./composer.js";
import { markdownOf, newConversation, newReply, promptOf, titleOf } from "./conversation.js";
import { element, find } from "./dom.js";
import { showGpuCheck } from "./gpu-check.js";
import { Loader } from "./loader.js";
import { notify } from "./notices.js";
import { Picker } from "./picker.js";
import { Preferences } from "./preferences.js";
import { writeReply } from "./reply.js";
import { showSidebar } from "./sidebar.js";
import { deleteConversation, loadConversations, saveConversation } from "./store.js";
import { Transcript } from "./transcript.js";

/** @import { Model } from "../package/src/types.js" */
/** @import { Conversation, Message, Question } from "./conversation.js" */

export class App {
  #preferences = new Preferences();
  #loader = new Loader(this.#preferences, () => this.#redraw());
  #picker = new Picker(this.#preferences, this.#loader);
  #composer = new Composer(this.#loader, {
    send: (question) => this.#continueFrom(this.#current.messages.length, question),
    stop: () => this.#replying?.stopper.abort(),
  });
  #transcript = new Transcript({
    resend: (original, edited) => this.#continueFrom(this.#current.messages.indexOf(original), edited),
    answerAgain: (last) => this.#continueFrom(this.#current.messages.indexOf(last) + (last.role === "user" ? 1 : 0)),
  });
  /** @type {Conversation[]} those that have messages, the latest first */
  #conversations = [];
  #current = newConversation("");
  /** @type {{ conversation: Conversation, stopper: AbortController } | undefined} */
  #replying;
  /** @type {HTMLElement | undefined} */
  #failure;
  #frame = 0;

  async start() {
    await this.#preferences.restore();
    try {
      const { conversations, problems } = await loadConversations();
      this.#conversations = conversations.sort((a, b) => b.savedAt - a.savedAt);
      for (const problem of problems) notify(`A conversation ${problem}. It is not shown, and is left as it is.`);
    } catch (error) {
      notify("The conversations could not be read.", error);
    }
    find("#starting").remove();
    this.#open(this.#conversations[0]);
    this.#listen();
    const { lastModel } = this.#preferences.values;
    if (lastModel) this.#loader.load({ ...lastModel, source: { id: lastModel.id } });
  }

  #listen() {
    find("#model").onclick = find("#welcome-model").onclick = () => this.#picker.open();
    find("#new-chat").onclick = () => this.#open();
    find("#menu").onclick = () => document.body.classList.toggle("menu-open");
    find("#scroller").onclick = () => document.body.classList.remove("menu-open");
    find("#export").onclick = () => this.#export();
    find("#check-gpu").onclick = showGpuCheck;
    find("#open-settings").onclick = () => {
      this.#preferences.edit(this.#current.system, this.#loader.model?.sampling ?? {}, () => {
        this.#current.system = this.#preferences.values.system;
        this.#save(this.#current);
      });
    };
    for (const suggestion of find("#suggestions").querySelectorAll("button")) {
      suggestion.onclick = () => this.#composer.focus(suggestion.textContent ?? "");
    }
  }

  #open(conversation = newConversation(this.#preferences.values.system)) {
    this.#current = conversation;
    document.body.classList.remove("menu-open");
    this.#showList();
    this.#composer.focus();
  }

  /** @param {Conversation} conversation */
  #remove(conversation) {
    if (this.#replying?.conversation === conversation) this.#replying.stopper.abort();
    this.#conversations = this.#conversations.filter((other) => other !== conversation);
    deleteConversation(conversation).catch((error) => notify("The conversation could not be deleted.", error));
    this.#open(conversation === this.#current ? undefined : this.#current);
  }

  /**
   * Keeps so many messages, adds `question` if there is one, and has the model reply.
   * @param {number} kept
   * @param {Question} [question]
   * @returns {boolean} whether that could be done now
   */
  #continueFrom(kept, question) {
    const { model, isLoading } = this.#loader;
    if (!model && !isLoading) this.#picker.open();
    if (!model || this.#replying) return false;
    const { system, messages } = this.#current;
    // Going back past a later question starts a branch, so that nothing after it is lost.
    const branches = messages.slice(kept + 1).some((message) => message.role === "user");
    const conversation = branches ? newConversation(system) : this.#current;
    const replaced = branches || question ? [] : messages.slice(kept);
    conversation.messages = [...messages.slice(0, kept), ...(question ? [question] : [])];
    this.#conversations = [conversation, ...this.#conversations.filter((other) => other !== conversation)];
    if (question) this.#save(conversation);
    this.#reply(conversation, model, replaced);
    this.#open(conversation);
    return true;
  }

  /**
   * @param {Conversation} conversation
   * @param {Model} model
   * @param {Message[]} replaced come back if the model writes nothing
   */
  async #reply(conversation, model, replaced) {
    const request = { ...this.#preferences.values.sampling, messages: promptOf(conversation) };
    const [reply, stopper] = [newReply(model.name), new AbortController()];
    conversation.messages.push(reply);
    this.#replying = { conversation, stopper };
    this.#failure?.remove();
    try {
      await writeReply(reply, model, request, { signal: stopper.signal, onChange: () => this.#redraw() });
    } catch (error) {
      const { code } = Object(error);
      reply.ending = stopper.signal.aborted || code === "unloaded" ? "stopped" : "failed";
      if (code === "device" || code === "out-of-memory") this.#loader.abandon(error);
      else if (reply.ending === "failed") this.#failure = notify("The model could not reply.", error);
      if (!reply.content && !reply.reasoning) conversation.messages.splice(-1, 1, ...replaced);
    }
    await this.#save(conversation);
    this.#replying = undefined;
    this.#redraw();
  }

  /** @param {Conversation} conversation */
  async #save(conversation) {
    if (!this.#conversations.includes(conversation)) return;
    const remedy = { label: "Export it", run: () => this.#export(conversation) };
    await saveConversation(conversation).catch((error) => notify("The conversation is not saved.", error, remedy));
  }

  #export(conversation = this.#current) {
    const href = URL.createObjectURL(new Blob([markdownOf(conversation)], { type: "text/markdown" }));
    element("a", { href, download: `${titleOf(conversation)}.md` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  #showList() {
    showSidebar(this.#conversations, this.#current, { open: (it) => this.#open(it), remove: (it) => this.#remove(it) });
    this.#draw();
  }

  /** Tokens can come faster than frames. */
  #redraw() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { messages } = this.#current;
    const latest = messages.findLast((message) => message.role === "assistant");
    document.body.classList.toggle("replying", this.#replying !== undefined);
    document.body.classList.toggle("has-model", this.#loader.model !== undefined || this.#loader.isLoading);
    find("#welcome").hidden = messages.length > 0;
    find("#export", "button").disabled = messages.length === 0;
    this.#composer.show(this.#replying !== undefined, latest ? latest.promptTokens + latest.tokens : 0);
    this.#transcript.show(this.#current);
  }
}
