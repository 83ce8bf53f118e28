// The chat page in Chromium, on a model whose replies are known.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { ChatPage } from "./support/chat-page.js";
import { launchChromium } from "./support/chromium.js";
import { CODE, MARKUP, scriptedModel } from "./support/scripted-model.js";
import { Server } from "./support/server.js";

/** @import { TestContext } from "node:test" */
/** @import { Page } from "playwright-core" */

const folder = scriptedModel();
const [models, browser] = [await Server.start({ "/scripted/": folder }), await launchChromium()];
after(() => Promise.all([browser.close(), models.close()]));
await browser.grantPermissions(["clipboard-read", "clipboard-write"]);

/**
 * The page with empty storage. It must not throw, nor ask any server but the two.
 * @param {TestContext} t
 */
async function openPage(t) {
  const [page, site] = [await browser.newPage(), await Server.ofSite()];
  /** @type {unknown[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));
  page.on(
    "request",
    (request) => [site, models].some(({ url }) => request.url().includes(url)) || faults.push(request.url()),
  );
  page.on("dialog", (dialog) => dialog.accept());
  t.after(async () => {
    site.close();
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(site.url);
  return new ChatPage(page);
}

/**
 * @param {ChatPage} chat
 * @param {number} [context]
 */
async function loadModel(chat, context) {
  await chat.lookUp(`${models.url}/scripted`);
  await chat.acceptPlan({ context });
  await chat.loaded();
  return chat;
}

/**
 * Puts `added` in a store, and gives all its records.
 * @param {Page} page
 * @param {[database: string, store: string]} place
 * @param {Record<string, unknown>} added
 */
function records(page, place, added = {}) {
  return page.evaluate(
    async ({ place: [name, store], added }) => {
      const done = (/** @type {IDBRequest} */ it) =>
        new Promise((resolve) => (it.onsuccess = () => resolve(it.result)));
      const records = (await done(indexedDB.open(name))).transaction(store, "readwrite").objectStore(store);
      for (const [key, record] of Object.entries(added)) records.put(record, key);
      const all = await done(records.getAll());
      await new Promise((resolve) => (records.transaction.oncomplete = resolve));
      return /** @type {any[]} */ (all);
    },
    { place, added },
  );
}

test("a conversation", async (t) => {
  const chat = await loadModel(await openPage(t));
  const { page } = chat;

  await t.test("markup in a reply or a question shows as text", async () => {
    assert.equal(await chat.ask(`markup ${MARKUP}`), `${MARKUP} [link](javascript:alert(1)) image`);
    assert.equal(await chat.questions.innerText(), `markup ${MARKUP}`);
    assert.equal(await page.locator("#transcript img, #conversations img, [href^=javascript]").count(), 0);
  });

  await t.test("reasoning folds away, and code can be copied", async () => {
    await chat.ask("think");
    assert.equal(await chat.replies.last().locator("strong").innerText(), "so");
    assert.equal(await page.getByText("Let me see.").isVisible(), false);
    await page.getByText("Reasoning").last().click();
    assert.equal(await page.getByText("Let me see.").isVisible(), true);
    await chat.button("Copy the code").click();
    assert.equal(await page.evaluate(() => navigator.clipboard.readText()), CODE);
  });

  await t.test("a reply can be stopped, and written again with other settings", async () => {
    await chat.send("forever");
    await chat.stopOnceItWrites();
    assert.match(await page.locator(".reply .actions").last().innerText(), /stopped/);
    await chat.changeSettings({ "Longest reply": "3", "System prompt": "Be brief." });
    await chat.button("Regenerate").click();
    await chat.idle();
    assert.deepEqual((await chat.replies.allTextContents()).slice(2), ["again and again "]);
    assert.match(await page.locator(".reply .actions").last().innerText(), /3 tokens at [\d.]+ a second.*by the limit/);
  });

  await t.test("the Enter of an input method does not send", async () => {
    await chat.draft.fill("你好");
    await chat.draft.dispatchEvent("keydown", { key: "Enter", isComposing: true });
    assert.equal(await chat.draft.inputValue(), "你好");
  });

  await t.test("it is exported as Markdown", async () => {
    const [download] = await Promise.all([page.waitForEvent("download"), chat.button("Export as Markdown").click()]);
    assert.match(readFileSync(await download.path(), "utf8"), /Be brief\.[^]*> Let me see\.[^]*## You\n\nforever\n/);
  });

  await t.test("editing an early question starts a branch, and both outlast a reload", async () => {
    await page.getByRole("button", { name: "Edit" }).first().click();
    await page.getByLabel("Edited message").fill("hi");
    await chat.button("Resend").click();
    await chat.idle();
    await page.reload();
    await chat.loaded();
    assert.deepEqual(await chat.replies.allTextContents(), ["Hello there."]);
    await page.locator("#conversations").getByText("markup").click();
    assert.equal(await chat.replies.count(), 3);
    await chat.button("Delete this conversation").click();
    assert.equal((await records(page, ["warpweft-chat", "conversations"])).length, 1);
  });

  await t.test("two tabs that change one conversation both keep theirs", async () => {
    const other = new ChatPage(await browser.newPage());
    await other.page.goto(page.url());
    await other.loaded();
    await other.changeSettings({ "System prompt": "From the other tab." });
    // Reading waits for the write.
    await records(other.page, ["warpweft-chat", "conversations"]);
    await other.page.close();
    await page.locator("#conversations").getByText("hi").click();
    await chat.ask("hi again");
    const saved = await records(page, ["warpweft-chat", "conversations"]);
    const summaries = saved.map(({ system, messages }) => `${system} ${messages.length}`);
    assert.deepEqual(summaries.sort(), ["Be brief. 4", "From the other tab. 2"]);
  });

  await t.test("a lost device is explained, and the conversation goes on after it", async () => {
    await page.workers()[0].evaluate(() => {
      const { createCommandEncoder } = GPUDevice.prototype;
      GPUDevice.prototype.createCommandEncoder = function () {
        this.destroy();
        return createCommandEncoder.call(this);
      };
    });
    await chat.send("still there?");
    assert.match(await chat.notice.innerText(), /The model has stopped[^]*lost.*your conversation is kept/);
    await chat.button("Load again").click();
    await chat.loaded();
    await chat.button("Get a reply").click();
    await chat.idle();
    assert.deepEqual(await chat.replies.allTextContents(), Array(3).fill("Hello there."));
  });

  await t.test("so is a GPU that runs out of memory, and the reply that was to be replaced stays", async () => {
    await page.workers()[0].evaluate(() => {
      const { createCommandEncoder } = GPUDevice.prototype;
      GPUDevice.prototype.createCommandEncoder = function () {
        this.dispatchEvent(new GPUUncapturedErrorEvent("uncapturederror", { error: new GPUOutOfMemoryError("") }));
        return createCommandEncoder.call(this);
      };
    });
    await chat.button("Regenerate").click();
    assert.match(await chat.notice.innerText(), /Out of Memory. Choose a smaller model/);
    await chat.idle();
    assert.deepEqual(await chat.replies.allTextContents(), Array(3).fill("Hello there."));
  });
});

test("a local folder loads, a file is read once, and dropped turns are shown", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await page.locator("#model").click();
  await page.locator("#folder-input").setInputFiles(folder);
  await chat.acceptPlan({ format: "4-bit", context: 128 });
  await chat.loaded();
  // The page can no longer read the folder, so from here on it is the copy that runs.
  await page.reload();
  await chat.loaded();

  const dataTransfer = await page.evaluateHandle(() => {
    const transfer = new DataTransfer();
    transfer.items.add(new File(["word ".repeat(70)], "notes.txt"));
    return transfer;
  });
  await page.dispatchEvent("main", "drop", { dataTransfer });
  assert.match(await page.locator("#attachments .chip").innerText(), /notes.txt\s+70 tokens/);
  await chat.ask("summary");
  await chat.ask("more");
  assert.match(await page.locator(".reply .actions").last().innerText(), /64 of the prompt's 78 were cached/);
  assert.equal(await page.locator("#context").innerText(), "81 of 128 tokens");
  await chat.ask("long ".repeat(30));
  assert.match(await page.locator(".divider").innerText(), /no longer sees the 2 messages above/);
  await chat.ask("long ".repeat(200));
  assert.match(await chat.notice.innerText(), /leaves no room for a reply/);

  await page.locator("#model").click();
  await chat.button("Delete scripted").click();
  await page.locator("#copies-section").waitFor({ state: "hidden" });
  assert.deepEqual(await records(page, ["warpweft-models", "pieces"]), []);
});

test("a download can be cancelled, and one that fails can be tried again", async (t) => {
  const chat = await openPage(t);
  await chat.lookUp("not an id");
  assert.match(await chat.notice.innerText(), /is neither a hub id/);
  await chat.button("Close").click();
  await chat.lookUp(`${models.url}/scripted`);
  await chat.page.locator("#plan").waitFor();
  /** @type {Promise<import("node:http").ServerResponse>} */
  const unanswered = new Promise((resolve) => {
    models.intercept = (_, response) => [resolve(response)];
  });
  await chat.acceptPlan();
  await Promise.all([once(await unanswered, "close"), chat.button("Cancel").click()]);

  models.intercept = () => undefined;
  await chat.lookUp(`${models.url}/scripted`);
  await chat.page.locator("#plan").waitFor();
  models.intercept = (_, response) => response.destroy();
  await chat.acceptPlan();
  assert.match(await chat.notice.innerText(), /could not be loaded[^]*Cannot fetch.*Check your connection/);
  models.intercept = () => undefined;
  await chat.button("Load again").click();
  await chat.loaded();
});

test("with storage full, the model loads all the same", async (t) => {
  const chat = await openPage(t);
  const session = await browser.newCDPSession(chat.page);
  await session.send("Storage.overrideQuotaForOrigin", { origin: new URL(chat.page.url()).origin, quotaSize: 1 });
  await loadModel(chat);
  assert.match(await chat.page.locator(".notice").first().innerText(), /without keeping a copy[^]*full.*delete models/);
});

test("records that are damaged or newer are reported, and not overwritten", async (t) => {
  const chat = await loadModel(await openPage(t));
  const [newer, damaged] = [{ version: 2 }, { version: 1, messages: "?" }];
  /** @type {[[string, string], Record<string, unknown>][]} */
  const planted = [
    [["warpweft-chat", "conversations"], { a: newer, b: damaged }],
    [["warpweft-chat", "settings"], { settings: newer }],
    [["warpweft-models", "copies"], { [`q8 ${models.url}/scripted/`]: newer }],
  ];
  for (const [place, added] of planted) await records(chat.page, place, added);
  await chat.page.reload();
  await loadModel(chat);
  const notices = (await chat.page.getByRole("alert").allTextContents()).join("\n");
  for (const subject of ["settings", "A conversation", "stored copy"]) {
    assert.match(notices, new RegExp(`${subject} was saved by a newer release`));
  }
  assert.match(notices, /A conversation is damaged/);
  for (const [place, added] of planted) assert.deepEqual(await records(chat.page, place), Object.values(added));
});

test("without WebGPU the page says so at once", async (t) => {
  const chat = await openPage(t);
  await chat.page.addInitScript(() => Reflect.deleteProperty(Navigator.prototype, "gpu"));
  await chat.page.reload();
  assert.match(await chat.notice.innerText(), /no WebGPU adapter. Use a recent Chrome/);
});
