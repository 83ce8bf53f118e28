// What the tests of the chat page share: a browser, and a server with a model whose replies are known.

import assert from "node:assert/strict";
import { after, afterEach } from "node:test";
import { ChatPage } from "./chat-page.js";
import { launchChromium } from "./chromium.js";
import { scriptedModel } from "./scripted-model.js";
import { Server } from "./server.js";

/** @import { TestContext } from "node:test" */
/** @import { Page } from "playwright-core" */

export const folder = scriptedModel();
export const models = await Server.start({ "/scripted/": folder, "/owner/first/": folder, "/owner/second/": folder });
export const SCRIPTED = `${models.url}/scripted`;
export const browser = await launchChromium();
await browser.grantPermissions(["clipboard-read", "clipboard-write"]);
afterEach(() => void (models.intercept = () => undefined));
after(() => Promise.all([browser.close(), models.close()]));

/**
 * A tab with the page. It must not throw, nor ask any server but the two.
 * @param {TestContext} t
 * @param {string} url
 */
export async function openTab(t, url) {
  const page = await browser.newPage();
  /** @type {unknown[]} */
  const faults = [];
  const isKnown = (/** @type {string} */ asked) => [new URL(url).origin, models.url].some((it) => asked.includes(it));
  page.on("pageerror", (error) => faults.push(error));
  page.on("request", (request) => isKnown(request.url()) || faults.push(request.url()));
  page.on("dialog", (dialog) => dialog.accept());
  t.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  await page.locator("#draft").waitFor();
  return new ChatPage(page);
}

/**
 * The page with empty storage.
 * @param {TestContext} t
 */
export async function openPage(t) {
  const site = await Server.ofSite();
  t.after(() => site.close());
  return openTab(t, site.url);
}

/**
 * Puts `added` in a store, and gives all its records.
 * @param {Page} page
 * @param {[database: string, store: string]} place
 * @param {Record<string, unknown>} added
 */
export function records(page, place, added = {}) {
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
