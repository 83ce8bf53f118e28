// Keeps one release of the page's files, so that it opens offline. Models are in IndexedDB, and pass by untouched.

/**
 * @typedef {{ path: string, integrity: string, isNeededAtOnce: boolean }} SiteFile
 * @typedef {{ waitUntil(work: Promise<unknown>): void }} Extendable
 * @typedef {Extendable & { request: Request, respondWith(response: Promise<Response>): void }} Fetch
 */

/** TypeScript has the types of a window here. */
const worker = Object(self);
// `scripts/web` writes this list. A browser that finds it changed installs a new worker beside the running one.
worker.importScripts("site-files.js");
/** @type {{ version: string, files: SiteFile[] }} */
const { version, files } = worker.release;

/** Other sites may share this origin, under other paths. */
const PREFIX = `warpweft ${worker.registration.scope} `;
const CACHE = PREFIX + version;
const filesByUrl = new Map(files.map((file) => [new URL(file.path, location.href).href, file]));

const olderCaches = async () => (await caches.keys()).filter((name) => name.startsWith(PREFIX) && name !== CACHE);

/**
 * The hash keeps a file of another release, as from a host in mid-update, out of this one's cache.
 * @param {SiteFile} file
 */
async function kept({ path, integrity }) {
  const cache = await caches.open(CACHE);
  const stored = await cache.match(path, { ignoreVary: true });
  if (stored) return stored;
  // The page has usually just fetched the file, so the HTTP cache is tried first.
  const get = (/** @type {RequestCache} */ mode) => fetch(path, { integrity, cache: mode });
  const response = await get("force-cache").catch(() => get("reload"));
  await cache.put(path, response.clone());
  return response;
}

async function install() {
  const isUpdate = (await olderCaches()).length > 0;
  await Promise.all(files.filter((file) => isUpdate || file.isNeededAtOnce).map(kept));
}

worker.oninstall = (/** @type {Extendable} */ event) => event.waitUntil(install());

worker.onactivate = (/** @type {Extendable} */ event) => {
  event.waitUntil(olderCaches().then((names) => Promise.all(names.map((name) => caches.delete(name)))));
};

worker.onmessage = (/** @type {Extendable & { data: string }} */ event) => {
  if (event.data === "take over") event.waitUntil(worker.skipWaiting());
  if (event.data === "keep all") event.waitUntil(Promise.allSettled(files.map(kept)));
};

worker.onfetch = (/** @type {Fetch} */ event) => {
  const { origin, pathname } = new URL(event.request.url);
  const file = filesByUrl.get(origin + pathname.replace(/\/index\.html$/, "/"));
  // If storage is full, the network still serves.
  if (file && event.request.method === "GET") event.respondWith(kept(file).catch(() => fetch(event.request)));
};
