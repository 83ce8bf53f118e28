import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { scratchFolder } from "./chromium.js";

/**
 * @param {string} cwd
 * @param {string[]} words
 */
export const npm = (cwd, ...words) => execFileSync("npm", words, { cwd, encoding: "utf8" }).trim();

/**
 * A new project that has these packages.
 * @param {string[]} packages
 */
export function projectWith(...packages) {
  const folder = scratchFolder();
  writeFileSync(join(folder, "package.json"), JSON.stringify({ private: true, type: "module" }));
  npm(folder, "install", "--ignore-scripts", "--no-audit", "--no-fund", ...packages);
  return folder;
}
