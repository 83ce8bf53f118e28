// The chat page with a released model, from a server that answers as the hub does.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ChatPage } from "./support/chat-page.js";
import { released } from "./support/checkpoints.js";
import { launchChromium } from "./support/chromium.js";
import { ROOT, Server } from "./support/server.js";

/** @type {{ name: string, model: string, request: any, text: string }[]} */
const references = JSON.parse(readFileSync(join(ROOT, "tests/cli/smollm2/greedy.json"), "utf8"));
const [{ model, request, text }] = references.filter(({ name, model }) => name === "code" && model.includes("135M"));
const WEIGHT_BYTES = 269_060_552;

test("SmolLM2-135M answers as the reference does, stops, and is there after a reload", async (t) => {
  const hub = await Server.start({ [`/${model}/`]: released(model) });
  const [site, browser] = [await Server.ofSite(), await launchChromium()];
  t.after(() => Promise.all([browser.close(), site.close(), hub.close()]));
  const chat = new ChatPage(await browser.newPage());
  await chat.page.goto(site.url);
  await chat.changeSettings({ "Hub mirror": hub.url, Temperature: "0" });
  await chat.button("Choose a model").click();
  await chat.page.getByRole("button", { name: "SmolLM2 135M" }).click();
  assert.deepEqual(hub.requests, []);
  await chat.acceptPlan({ format: "As stored", context: 512 });
  await chat.page.getByText(/\d+ MB of 269 MB on the GPU · \d+ MB downloaded/).waitFor();
  await chat.loaded();
  // The tokenizer has 2 MB.
  assert.ok(hub.takeBytes() < WEIGHT_BYTES + 3e6);

  await chat.send(request.messages[0].content);
  await chat.stopOnceItWrites();
  assert.match(await chat.page.locator(".remark").innerText(), /Stopped/);
  // The first six of the reference's tokens are five words.
  const start = text.split(" ").slice(0, 5).join(" ");
  await chat.changeSettings({ "Longest reply": "6" });
  await chat.button("Regenerate").click();
  await chat.idle();
  assert.equal(await chat.replies.innerText(), start);
  t.diagnostic(await chat.page.locator(".reply .actions").innerText());

  await chat.page.reload();
  await chat.loaded();
  assert.deepEqual(
    [await chat.questions.innerText(), await chat.replies.innerText()],
    [request.messages[0].content, start],
  );
  assert.deepEqual(hub.requests, []);
});
