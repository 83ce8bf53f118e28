import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { chromium } from "playwright-core";

/** @import { Page } from "playwright-core" */

const FLAGS = [
  // Allows the software adapter, SwiftShader.
  "--enable-unsafe-webgpu",
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

/** Only so that nothing waits for ever: a software adapter on a busy machine is very slow. */
export const PATIENCE_MS = 5 * 60_000;

/** A folder that goes when the process ends. */
export function scratchFolder() {
  const folder = mkdtempSync(join(tmpdir(), "warpweft-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

/** The program that `CHROMIUM` names, on a new profile, since a private window keeps its storage in memory. */
export async function launchChromium() {
  const options = { executablePath: process.env.CHROMIUM, args: FLAGS };
  const browser = await chromium.launchPersistentContext(scratchFolder(), options);
  browser.setDefaultTimeout(PATIENCE_MS);
  return browser;
}

/**
 * Runs `script` in the page with the package and `input`.
 * @template Input, Output
 * @param {Page} page
 * @param {Input} input
 * @param {(warpweft: typeof import("../../../web/package/src/types.js"), input: Input) => Promise<Output>} script
 * @returns {Promise<Output>}
 */
export function withPackage(page, input, script) {
  return page.evaluate(`import("/package/src/index.js").then((it) => (${script})(it, ${JSON.stringify(input)}))`);
}
