// Finding, downloading and loading models on the chat page.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { SCRIPTED, browser, models, openPage, records } from "./support/page-suite.js";

/** @import { ServerResponse } from "node:http" */

/**
 * Leaves unanswered the requests for the weights themselves, and gives the first of them.
 * @returns {Promise<ServerResponse>}
 */
function stall() {
  return new Promise((resolve) => {
    models.intercept = ({ url, headers }, response) => {
      const [start, end] = headers.range?.match(/\d+/g) ?? [];
      return url?.endsWith(".safetensors") && Number(end) - Number(start) > 10_000 && [resolve(response)];
    };
  });
}

test("a download can be cancelled, and one that fails can be tried again", async (t) => {
  const chat = await openPage(t);
  await chat.lookUp("not/an/id");
  assert.match(await chat.notice.innerText(), /is neither a hub id/);
  await chat.button("Close").click();
  await chat.lookUp(SCRIPTED);
  await chat.page.locator("#plan").waitFor();
  /** @type {Promise<import("node:http").ServerResponse>} */
  const unanswered = new Promise((resolve) => {
    models.intercept = (_, response) => [resolve(response)];
  });
  await chat.acceptPlan();
  await Promise.all([once(await unanswered, "close"), chat.button("Cancel").click()]);

  models.intercept = () => undefined;
  await chat.lookUp(SCRIPTED);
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
  await chat.load(SCRIPTED);
  assert.match(
    await chat.page.locator(".notice", { hasText: "No copy" }).innerText(),
    /No copy of scripted is kept[^]*full.*delete models/,
  );
  assert.deepEqual(await records(chat.page, ["warpweft-models", "pieces"]), []);
});

test("the hub is searched, a token opens a gated model, and downloads wait in a queue", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  const found = (/** @type {string} */ id, /** @type {string} */ model_type) => {
    return { id, gated: "auto", config: { model_type }, safetensors: { total: 2e6 } };
  };
  models.intercept = ({ url, method, headers }, response) => {
    if (method === "OPTIONS")
      return response.writeHead(204, { "access-control-allow-headers": "authorization,range" }).end();
    if (url?.includes("search=loom"))
      return response.end(JSON.stringify([found("owner/first", "llama"), found("a/b", "t5")]));
    return headers.authorization !== "Bearer hf_secret" && response.writeHead(401).end();
  };
  await chat.changeSettings({ "Hub mirror": models.url });
  await chat.lookUp("loom");
  await page.getByRole("button", { name: /owner.first.*needs a token/ }).waitFor();
  assert.equal(await page.locator("#picker-status li").count(), 1);
  await page.getByRole("button", { name: "owner/first" }).click();
  assert.match(await chat.notice.innerText(), /gated.*token/);
  await chat.button("Close").click();

  await chat.changeSettings({ "Access token": "hf_secret" });
  for (const source of ["owner/first", "huggingface.co/owner/second/tree/main"]) {
    await chat.lookUp(source);
    await chat.button("Download only").click();
  }
  await page.getByText("owner/second is stored").waitFor();
  models.takeBytes();
  await page.locator("#model").click();
  await page.getByRole("button", { name: /^owner.second.*Stored/ }).click();
  await chat.acceptPlan({ context: 192 });
  await chat.loaded();
  assert.equal(await chat.ask("hi"), "Hello there.");
  assert.deepEqual(models.requests, []);

  await page.locator("#model").click();
  await page.getByRole("button", { name: /^owner.second.*Loaded/ }).click();
  await page.locator("#plan").waitFor();
  assert.equal(await page.getByRole("spinbutton", { name: "Context" }).inputValue(), "192");
});

test("a silent hub is reported, a download goes on in its format, and deleting it stops it", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await chat.lookUp(SCRIPTED);
  await page.locator("#plan").waitFor();
  stall();
  await chat.acceptPlan({ format: "4-bit" });
  await page.getByText("connection lost").waitFor();
  await chat.button("Cancel").click();
  assert.equal(await chat.focused(), "draft");

  models.intercept = () => undefined;
  await chat.lookUp(SCRIPTED);
  await page.locator("#plan").waitFor();
  assert.match(await page.locator("#formats label:has(:checked)").innerText(), /4-bit[^]*Goes on from/);
  const stalled = stall();
  await chat.acceptPlan();
  const closed = once(await stalled, "close");
  await page.locator("#model").click();
  await chat.button("Delete scripted").click();
  await closed;
  await page.locator("#copies-section").waitFor({ state: "hidden" });
  assert.equal(await page.locator("#transfers .card").count(), 0);
  assert.deepEqual(await records(page, ["warpweft-models", "pieces"]), []);
});

test("a row of the catalogue leads to a fresh proposal, and no further", async (t) => {
  const chat = await openPage(t);
  const { page } = chat;
  await page.locator("#model").click();
  const row = page.getByRole("button", { name: "SmolLM2 360M" });
  await row.waitFor();
  await page.locator("#gpu-memory").fill("0.1");
  await row.dblclick({ delay: 50 });
  await chat.button("Try anyway").waitFor();
  await chat.button("Back").click();
  assert.match(await chat.focused(), /SmolLM2 360M.*Too large/);
  for (let repeats = 0; repeats < 5; repeats++) await page.keyboard.down("Enter");
  await page.keyboard.up("Enter");
  await chat.button("Try anyway").waitFor();
  assert.equal(await page.locator("#transfers .card").count(), 0);
});

test("advice can be followed on this page", async (t) => {
  for (const [file, status, advice] of /** @type {const} */ ([
    ["chat_template.jinja", 404, /no chat template.*Choose a model that is made for chat/],
    ["tokenizer.json", 404, /no tokenizer.*Choose a model that is made for chat/],
    ["tokenizer.json", 503, /server is busy/],
  ])) {
    const chat = await openPage(t);
    models.intercept = () => undefined;
    await chat.lookUp(SCRIPTED);
    models.intercept = ({ url }, response) => url?.endsWith(file) && response.writeHead(status).end();
    await chat.acceptPlan();
    const notice = await chat.notice.innerText();
    assert.match(notice, advice);
    assert.doesNotMatch(notice, /--raw|your connection/);
  }
});
