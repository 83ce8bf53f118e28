// What a user does on the chat page.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

/** @import { Page } from "playwright-core" */

export class ChatPage {
  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    this.draft = page.getByLabel("Message", { exact: true });
    this.questions = page.locator(".question .bubble");
    this.replies = page.locator(".reply > .markdown");
    this.notice = page.getByRole("alert").last();
  }

  /** @param {string} name */
  button(name) {
    return this.page.getByRole("button", { name, exact: true }).last();
  }

  /** @param {string} source a hub id or a URL */
  async lookUp(source) {
    await this.page.locator("#model").click();
    await this.page.getByLabel("Search words, hub id or URL").fill(source);
    await this.button("Look up").click();
  }

  /** @param {{ format?: string, context?: number }} changes to the proposal */
  async acceptPlan({ format, context } = {}) {
    if (format) await this.page.locator("#formats label", { hasText: format }).click();
    if (context) await this.page.getByRole("spinbutton", { name: "Context" }).fill(String(context));
    await this.button("Load").click();
  }

  /**
   * @param {string} source
   * @param {{ format?: string, context?: number }} [changes]
   */
  async load(source, changes) {
    await this.lookUp(source);
    await this.acceptPlan(changes);
    await this.loaded();
    return this;
  }

  async loaded() {
    await this.page.locator("#model-details:has-text('tokens'), .notice:has-text('could not be loaded')").waitFor();
    assert.deepEqual(await this.page.locator(".notice:has-text('could not be loaded')").allTextContents(), []);
  }

  /** @param {Record<string, string>} values by label */
  async changeSettings(values) {
    await this.button("Settings").click();
    for (const [label, value] of Object.entries(values)) await this.page.getByLabel(label).fill(value);
    await this.button("Save").click();
  }

  /** @param {string} text */
  async send(text) {
    await this.draft.fill(text);
    await this.draft.press("Enter");
  }

  async idle() {
    await this.page.locator("body:not(.replying)").waitFor();
  }

  /** @param {string} text */
  async ask(text) {
    await this.send(text);
    await this.idle();
    return this.replies.last().innerText();
  }

  async writing() {
    await this.page.locator(".reply[aria-busy=true] > .markdown > *").first().waitFor();
  }

  /** The id, title or label of what has the focus. */
  focused() {
    return this.page.evaluate(() => {
      const { id, title, ariaLabel, textContent } = Object(document.querySelector(":focus"));
      return id || title || ariaLabel || textContent;
    });
  }

  /** @param {string} name of the button that exports */
  async exported(name) {
    const [download] = await Promise.all([this.page.waitForEvent("download"), this.button(name).click()]);
    return readFileSync(await download.path(), "utf8");
  }

  /**
   * @param {string} input its id
   * @param {string} name
   * @param {string | Buffer} content
   */
  async choose(input, name, content) {
    await this.page.locator(`#${input}`).setInputFiles({ name, mimeType: "", buffer: Buffer.from(content) });
  }

  async stopOnceItWrites() {
    await this.writing();
    await this.button("Stop").click();
    await this.idle();
  }
}
