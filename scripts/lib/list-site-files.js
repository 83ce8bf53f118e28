// Writes site-files.js in the folder of the site. It tells the service worker which files make up this release.

import { createHash } from "node:crypto";
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

/** The page never fetches the grammar engine, and it needs the others only once a model has been loaded. */
const UNUSED = /grammar-module_bg\.wasm$/;
const LATER = /katex\/|pdf-module/;

const site = process.argv[2];
const digest = (/** @type {Buffer | string} */ content) => createHash("sha256").update(content).digest("base64");
const paths = ["page", "package/src"]
  .flatMap((folder) => readdirSync(join(site, folder), { recursive: true }).map((path) => `${folder}/${path}`))
  .filter((path) => /\.(js|css|wasm|svg|png|woff2)$/.test(path) && !UNUSED.test(path))
  .concat("index.html", "manifest.webmanifest")
  .sort();
const files = paths.map((path) => ({
  path: path === "index.html" ? "./" : path,
  integrity: `sha256-${digest(readFileSync(join(site, path)))}`,
  isNeededAtOnce: !LATER.test(path),
}));
const release = { version: digest(JSON.stringify(files)), files };
writeFileSync(join(site, "site-files.js"), `self.release = ${JSON.stringify(release)};\n`);
