// The chat page loses nothing to an edit, a reload, a second tab or a new release.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { SCRIPTED, models, openPage, openTab, records } from "./support/page-suite.js";
import { ROOT } from "./support/server.js";

/** @import { ChatPage } from "./support/chat-page.js" */

const titles = (/** @type {ChatPage} */ chat) => chat.page.locator("#conversations [aria-current]").allTextContents();

test("every version, the draft and the reply so far outlast a reload", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED);
  const { page } = chat;
  await chat.ask("first");
  await chat.ask("second");
  await page.getByRole("button", { name: "Edit" }).first().click();
  await page.getByLabel("Edited message").fill("forever");
  await chat.button("Resend").click();
  await chat.writing();
  await chat.button("New chat").click();
  await chat.draft.fill("a later draft");
  await page.locator("#conversations").getByText("first").click();
  await chat.draft.fill("my draft");
  const soFar = await chat.replies.innerText();
  await page.reload();
  await chat.loaded();

  assert.ok((await chat.replies.innerText()).startsWith(soFar.trim()));
  assert.match(await page.locator(".reply").innerText(), /Interrupted[^]*2 \/ 2/);
  assert.deepEqual([await chat.draft.inputValue(), await titles(chat)], ["my draft", ["Untitled", "first"]]);
  await chat.button("Previous version").click();
  assert.deepEqual(await chat.questions.allTextContents(), ["first", "second"]);

  await chat.button("Rename this conversation").click();
  await page.getByLabel("Title").fill("Weaving");
  await page.keyboard.press("Enter");
  await page.reload();
  await chat.loaded();
  assert.deepEqual(await titles(chat), ["Untitled", "Weaving"]);
  assert.deepEqual(await chat.replies.allTextContents(), ["Hello there.", "Hello there."]);
});

test("two tabs see each other's turns, settings and deletions", async (t) => {
  const one = await (await openPage(t)).load(SCRIPTED);
  await one.ask("first");
  const two = await openTab(t, one.page.url());
  await two.loaded();
  await two.ask("second");
  await one.questions.getByText("second").waitFor();

  await one.button("Settings").click();
  await two.changeSettings({ Temperature: "0.5", "System prompt": "Be brief." });
  await one.page.getByLabel("Theme").selectOption("dark");
  await one.page.getByLabel("Top-k").fill("7");
  await one.button("Save").click();
  await two.page.locator("html[data-theme=dark]").waitFor();
  const [{ system, sampling }] = await records(one.page, ["warpweft-chat", "settings"]);
  assert.deepEqual([system, sampling], ["Be brief.", { temperature: 0.5, top_k: 7 }]);

  await two.button("Delete this conversation").press("Enter");
  await one.questions.first().waitFor({ state: "detached" });
  await one.page.reload();
  await one.loaded();
  assert.deepEqual(await titles(one), []);
  assert.doesNotMatch(JSON.stringify(await records(one.page, ["warpweft-chat", "conversations"])), /first|second/);
});

test("the settings save only what was changed, however they are closed", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await chat.draft.fill("an older chat");
  await chat.button("New chat").click();
  await chat.button("Settings").click();
  await page.getByLabel("System prompt").fill("Be brief.");
  await page.mouse.click(5, 5);
  await page.locator("#conversations").getByText("Untitled").click();
  await chat.button("Settings").click();
  assert.equal(await page.getByLabel("System prompt").inputValue(), "");
  await page.getByLabel("Theme").selectOption("dark");
  await chat.button("Save").click();
  const [{ system, theme }] = await records(page, ["warpweft-chat", "settings"]);
  assert.deepEqual([system, theme], ["Be brief.", "dark"]);
});

test("the desktop app's conversation opens, and an export brings back a deleted one", async (t) => {
  const chat = await openPage(t);
  const file = readFileSync(join(ROOT, "src/runtime/conversation/tests/desktop-1.json"), "utf8");
  await chat.choose("import-input", "desktop.json", file);
  await chat.questions.first().waitFor();
  const shown = await chat.page.locator("#transcript").innerText();
  const exported = await chat.exported("Export as JSON");
  const texts = (/** @type {string} */ json) =>
    JSON.parse(json).turns.map((/** @type {any} */ turn) => [turn.question.text, turn.answer.text]);
  assert.deepEqual(texts(exported), texts(file));

  await chat.button("Delete this conversation").press("Enter");
  await chat.choose("import-input", "again.json", exported);
  await chat.questions.first().waitFor();
  assert.equal(await chat.page.locator("#transcript").innerText(), shown);
  await chat.choose("import-input", "notes.json", "[1]");
  assert.match(await chat.notice.innerText(), /notes.json was not imported[^]*is damaged/);
});

test("the storage that the first release wrote opens whole", async (t) => {
  // This is a dump of both databases, after a chat on the page of commit 3cd6aa0. Bytes are in base64.
  const dump = readFileSync(join(ROOT, "tests/browser/storage-1.json"), "utf8");
  const chat = await openPage(t);
  const { page } = chat;
  await page.locator("#model").click();
  await page.locator("#catalogue li").first().waitFor();
  await page.evaluate(async (dump) => {
    const bytes = (/** @type {string} */ text) => Uint8Array.from(atob(text), (it) => it.charCodeAt(0));
    for (const { database, store, entries } of JSON.parse(dump)) {
      const request = indexedDB.open(database);
      await new Promise((resolve) => (request.onsuccess = resolve));
      const records = request.result.transaction(store, "readwrite").objectStore(store);
      for (const [key, value] of entries) records.put(store === "pieces" ? bytes(value) : value, key);
      await new Promise((resolve) => (records.transaction.oncomplete = resolve));
    }
  }, dump);
  models.takeBytes();
  const opened = await openTab(t, page.url());
  await opened.loaded();
  assert.deepEqual(await titles(opened), ["forever", "think"]);
  assert.match(await opened.page.locator(".reply").innerText(), /^again [^]*Stopped/);
  assert.match(await opened.page.locator("html[data-theme=dark] #model").innerText(), /scripted\s+4-bit · 256 tokens/);
  await opened.page.locator("#conversations").getByText("think").click();
  assert.equal(await opened.ask("more"), "Hello there.");
  const exported = await opened.exported("Export as Markdown");
  assert.match(exported, /Be brief\.[^]*notes.txt[^]*Café 你好[^]*> Let me see\.[^]*def twice[^]*hi\n[^]*more\n/);
  assert.deepEqual([models.requests, await opened.page.getByRole("alert").count()], [[], 0]);
});
