// The chat page in Chromium, on a model whose replies are known.

import assert from "node:assert/strict";
import { test } from "node:test";
import { SCRIPTED, folder, models, openPage, records } from "./support/page-suite.js";
import { CODE, MARKUP } from "./support/scripted-model.js";

test("a conversation", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED);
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
    await page.locator("summary").last().click();
    assert.equal(await page.getByText("Let me see.").isVisible(), true);
    await chat.button("Copy the code").click();
    assert.equal(await page.evaluate(() => navigator.clipboard.readText()), CODE);
  });

  await t.test("a reply can be stopped, and written again with other settings", async () => {
    await chat.send("forever");
    await chat.stopOnceItWrites();
    assert.match(await page.locator(".remark").last().innerText(), /Stopped/);
    await chat.changeSettings({ "Longest reply": "3", "System prompt": "Be brief." });
    await chat.button("Regenerate").click();
    await chat.idle();
    assert.deepEqual((await chat.replies.allTextContents()).slice(2), ["again and again"]);
    assert.match(
      await page.locator(".reply").last().innerText(),
      /Cut short at the longest[^]*3 tokens at [\d.]+ a second/,
    );
  });

  await t.test("the Enter of an input method does not send", async () => {
    await chat.draft.fill("你好");
    await chat.draft.dispatchEvent("keydown", { key: "Enter", isComposing: true });
    assert.equal(await chat.draft.inputValue(), "你好");
  });

  await t.test("it is exported as Markdown", async () => {
    assert.match(await chat.exported("Export as Markdown"), /Be brief\.[^]*> Let me see\.[^]*## You\n\nforever\n/);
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
    await chat.button("Regenerate").click();
    await chat.idle();
    assert.equal(await chat.replies.last().innerText(), "Hello there.");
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
    await chat.button("Previous version").click();
    assert.equal(await chat.replies.last().innerText(), "Hello there.");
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

  await page.locator("#model").click();
  await chat.button("Delete scripted").click();
  await page.locator("#copies-section").waitFor({ state: "hidden" });
  assert.deepEqual(await records(page, ["warpweft-models", "pieces"]), []);
});

test("records that are damaged or newer are reported, and not overwritten", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED);
  const [newer, damaged] = [{ version: 9 }, { version: 1, messages: "?" }];
  /** @type {[[string, string], Record<string, unknown>][]} */
  const planted = [
    [["warpweft-chat", "conversations"], { a: newer, b: damaged }],
    [["warpweft-chat", "settings"], { settings: newer }],
    [["warpweft-models", "copies"], { [`q8 ${models.url}/scripted/`]: newer }],
  ];
  for (const [place, added] of planted) await records(chat.page, place, added);
  await chat.page.reload();
  await chat.load(SCRIPTED);
  const notices = (await chat.page.getByRole("alert").allTextContents()).join("\n");
  for (const subject of ["settings", "stored copy"]) {
    assert.match(notices, new RegExp(`${subject} was saved by a newer release`));
  }
  assert.match(notices, /conversation cannot be shown.*has version 9/);
  assert.match(notices, /conversation cannot be shown.*is damaged/);
  for (const [place, added] of planted) assert.deepEqual(await records(chat.page, place), Object.values(added));
});

test("without WebGPU the page says so at once", async (t) => {
  const chat = await openPage(t);
  await chat.page.addInitScript(() => Reflect.deleteProperty(Navigator.prototype, "gpu"));
  await chat.page.reload();
  assert.match(await chat.notice.innerText(), /no WebGPU adapter. Use a recent Chrome/);
});

test("a message that is too long is announced, and costs no earlier turn", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED, { context: 128 });
  const { page } = chat;
  await chat.ask("one two");
  await chat.draft.fill("long ".repeat(200));
  await page.getByText(/will not fit: it takes 201 tokens, and the context holds 128/).waitFor();
  await chat.draft.press("Enter");
  assert.equal(await chat.questions.count(), 1);

  // Sent before it has been measured, it is refused and then left out.
  await chat.draft.evaluate((/** @type {HTMLTextAreaElement} */ field) => {
    field.dispatchEvent(new Event("input"));
    field.form?.requestSubmit();
  });
  await chat.idle();
  assert.match(await page.locator(".remark").last().innerText(), /leaves no room for a reply/);
  await chat.ask("three");
  assert.equal(await page.locator(".divider").count(), 0);
  assert.equal(await page.locator("#context").innerText(), "9 of 128 tokens");
});

test("Enter waits for a model that loads, runs beside another chat's reply, or says why not", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await chat.lookUp(SCRIPTED);
  await page.locator("#plan").waitFor();
  models.intercept = (_, response) => response.writeHead(429, { "retry-after": "0" }).end();
  await chat.acceptPlan();
  await chat.send("forever");
  await page.getByText("Waiting for the model").waitFor();
  models.intercept = () => undefined;
  await chat.writing();
  await chat.send("not yet");
  await page.getByText("Wait for this reply, or stop it.").waitFor();
  assert.equal(await chat.draft.inputValue(), "not yet");

  await chat.button("New chat").click();
  await chat.send("hi");
  await page.getByText("Hello there.").waitFor();
  await page.locator("#conversations").getByText("forever").click();
  assert.equal(await chat.draft.inputValue(), "not yet");
  await chat.stopOnceItWrites();
  assert.equal(await chat.focused(), "draft");
});

test("the keyboard and a double click do what they seem to", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED);
  const { page } = chat;
  await chat.draft.fill("forever");
  await chat.button("Send").dblclick();
  await chat.stopOnceItWrites();
  assert.equal(await chat.questions.count(), 1);

  await chat.button("Edit").click();
  await page.keyboard.press("Escape");
  assert.equal(await chat.focused(), "Edit");
  await chat.button("Regenerate").press("Enter");
  await chat.stopOnceItWrites();
  await chat.button("Previous version").press("Enter");
  assert.equal(await chat.focused(), "Next version");
  await chat.button("Delete this conversation").press("Enter");
  assert.equal(await chat.focused(), "draft");
});

test("at 375×667 nothing overflows, controls have 44 px, and the drawer holds the focus", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await page.setViewportSize({ width: 375, height: 667 });
  const assertUsable = async () => {
    const faults = await page.evaluate(() => {
      const shown = [...document.querySelectorAll("button, select, summary, h1, h2, h3, .notice, .bubble, dialog")];
      return shown.flatMap((node) => {
        const { width, height, right } = node.getBoundingClientRect();
        const isSmall = node.matches("button, select, summary") && Math.min(width, height) < 44;
        const overflows = right > innerWidth || (node.matches("h1, h2, h3, dialog") && node.scrollWidth > width + 1);
        return node.checkVisibility({ opacityProperty: true }) && (isSmall || overflows) ? [node.outerHTML] : [];
      });
    });
    assert.deepEqual(faults, []);
  };
  await chat.lookUp(`${models.url}/${"long".repeat(40)}`);
  await chat.notice.waitFor();
  await assertUsable();
  await chat.button("Close").click();
  await chat.load(SCRIPTED);
  await chat.ask(`think ${"x".repeat(200)}`);
  await chat.ask("wide");
  await assertUsable();
  await chat.button("Settings").click();
  await assertUsable();
  await page.keyboard.press("Escape");

  await chat.button("Conversations").click();
  await assertUsable();
  for (let presses = 0; presses < 12; presses++) {
    await page.keyboard.press("Tab");
    assert.equal(await page.locator("main :focus").count(), 0);
  }
  await chat.button("New chat").press("Escape");
  assert.deepEqual([await page.locator("#sidebar").isVisible(), await chat.focused()], [false, "menu"]);
});
