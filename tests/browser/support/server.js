// A file server on the loopback address that answers as static hosts and the hub do, and can be made to fail.

import { once } from "node:events";
import { createReadStream, readdirSync, statSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { pipeline } from "node:stream";
import { fileURLToPath } from "node:url";

/** @import { IncomingMessage, ServerResponse } from "node:http" */

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const COMMIT = "c".repeat(40);

/** @type {Record<string, string>} */
const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".svg": "image/svg+xml",
  ".wasm": "application/wasm",
};

export class Server {
  url = "";
  /** @type {{ path: string, bytes: number }[]} */
  requests = [];
  /** @type {(request: IncomingMessage, response: ServerResponse) => unknown} if it gives anything, it has answered */
  intercept = () => undefined;
  #folders;
  #server = createServer((request, response) => this.#answer(request, response));

  /** @param {Record<string, string>} folders by path, such as `/owner/name/`; the first that matches is served */
  constructor(folders) {
    this.#folders = Object.entries(folders);
  }

  /** @param {Record<string, string>} folders */
  static async start(folders) {
    const server = new Server(folders);
    await once(server.#server.listen(0, "127.0.0.1"), "listening");
    server.url = `http://127.0.0.1:${Object(server.#server.address()).port}`;
    return server;
  }

  /** Of the chat page and the package. Each has its own origin, and so its own storage. */
  static ofSite() {
    return Server.start({ "/": join(ROOT, "web") });
  }

  /** Forgets the requests so far, and gives the bytes that they were sent. */
  takeBytes() {
    return this.requests.splice(0).reduce((sum, { bytes }) => sum + bytes, 0);
  }

  close() {
    this.#server.close().closeAllConnections();
  }

  /**
   * @param {IncomingMessage} request
   * @param {ServerResponse} response
   */
  #answer(request, response) {
    const { pathname, searchParams } = new URL(request.url ?? "", this.url);
    const entry = { path: pathname, bytes: 0 };
    this.requests.push(entry);
    response.setHeader("access-control-allow-origin", "*");
    response.setHeader(
      "access-control-expose-headers",
      "content-range, etag, ratelimit, retry-after, x-error-code, x-repo-commit",
    );
    if (this.intercept(request, response)) return;

    const [, repository] = /^\/api\/models(\/[^/]+\/[^/]+)/.exec(pathname) ?? [];
    const [, listed] = this.#folders.find(([prefix]) => prefix === `${repository}/`) ?? [];
    if (listed) {
      const siblings = readdirSync(listed).map((name) => ({
        rfilename: name,
        size: statSync(join(listed, name)).size,
      }));
      return void response.end(JSON.stringify({ sha: COMMIT, siblings }));
    }

    const path = pathname.replace(/\/resolve\/\w+\//, "/").replace(/\/$/, "/index.html");
    const isHub = pathname.includes("/resolve/");
    if (isHub) response.setHeader("x-repo-commit", COMMIT);
    const [prefix, folder] = this.#folders.find(([prefix]) => path.startsWith(prefix)) ?? [];
    const file = prefix && folder ? join(folder, path.slice(prefix.length)) : "";
    const stat = statSync(file, { throwIfNoEntry: false });
    if (!stat?.isFile()) return void response.writeHead(404, isHub ? { "x-error-code": "EntryNotFound" } : {}).end();

    // The hub signs a redirect to storage for the range that was asked for, or for any range if there was none.
    const askedRange = request.headers.range ?? "any";
    if (isHub && /\.(safetensors|gguf)$/.test(path)) {
      return void response.writeHead(302, { location: `${path}?signed=${askedRange}` }).end();
    }
    if (![null, "any", askedRange].includes(searchParams.get("signed"))) {
      response.removeHeader("access-control-allow-origin");
      return void response.writeHead(403).end("Auth failed: invalid range");
    }

    const range = /^bytes=(\d+)-(\d+)$/.exec(request.headers.range ?? "");
    const [start, end] = range ? [Number(range[1]), Math.min(Number(range[2]), stat.size - 1)] : [0, stat.size - 1];
    const etag = `"${stat.mtimeMs}${searchParams.has("signed") ? "-storage" : ""}"`;
    if (request.headers["if-none-match"] === etag) return void response.writeHead(304).end();
    response.writeHead(range ? 206 : 200, {
      "content-type": TYPES[extname(file)] ?? "application/octet-stream",
      "content-length": end + 1 - start,
      etag,
      ...(range && { "content-range": `bytes ${start}-${end}/${stat.size}` }),
    });
    if (request.method === "HEAD") return void response.end();
    entry.bytes = end + 1 - start;
    pipeline(createReadStream(file, { start, end }), response, () => {});
  }
}
