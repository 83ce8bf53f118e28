// The chat page with a released model in Q4_K_M. `SMOLLM2_GGUF` names the file, which scripts/test-browser makes.

import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { ChatPage } from "../support/chat-page.js";
import { launchChromium } from "../support/chromium.js";
import { Server } from "../support/server.js";

test("SmolLM2-135M in Q4_K_M chats with its own template, and is there after a reload", async (t) => {
  const file = process.env.SMOLLM2_GGUF;
  assert.ok(file, "set SMOLLM2_GGUF");
  const hub = await Server.start({ "/owner/smollm2/": dirname(file) });
  const [site, browser] = [await Server.ofSite(), await launchChromium()];
  t.after(() => Promise.all([browser.close(), site.close(), hub.close()]));
  const chat = new ChatPage(await browser.newPage());
  await chat.page.goto(site.url);
  await chat.changeSettings({ "Hub mirror": hub.url, Temperature: "0", "Longest reply": "10" });
  await chat.lookUp("owner/smollm2:Q4_K_M");
  await chat.acceptPlan({ context: 512 });
  await chat.loaded();
  // The header has 2 MB, and is read to inspect the model, to check it and to keep it.
  assert.ok(hub.takeBytes() < statSync(file).size + 10e6);
  assert.match(await chat.ask("What is the capital of France?"), /Paris/);

  await chat.page.reload();
  await chat.loaded();
  assert.deepEqual(hub.requests, []);
});
