// The package's parts that find and fetch files. They need no browser.

import assert from "node:assert/strict";
import { readFileSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { after, beforeEach, test } from "node:test";
import { gzipSync } from "node:zlib";
import { Downloader } from "../../web/package/src/http.js";
import { KeptFiles } from "../../web/package/src/kept-files.js";
import { originOf } from "../../web/package/src/origin.js";
import { ReadAhead } from "../../web/package/src/read-ahead.js";
import { RemoteFiles } from "../../web/package/src/remote-files.js";
import { randomNumbers } from "./support/random.js";
import { scriptedModel } from "./support/scripted-model.js";
import { COMMIT, ROOT, Server } from "./support/server.js";

const WEIGHTS = "model.safetensors";
const folder = scriptedModel();
const weights = new Uint8Array(readFileSync(join(folder, WEIGHTS)));
const server = await Server.start({ "/owner/name/": folder });
after(() => server.close());
beforeEach(() => {
  server.intercept = () => undefined;
  server.takeBytes();
});

/**
 * @param {string} source
 * @param {(seconds: number) => void} [onRateLimit]
 */
async function remote(source, onRateLimit) {
  const origin = Object(await originOf(source, server.url));
  return new RemoteFiles(origin, { commit: null, stamps: {} }, new Downloader({ onRateLimit }));
}

test("the wasm file is under 3 MB compressed", (t) => {
  const { length } = gzipSync(readFileSync(join(ROOT, "web/package/src/bindings_bg.wasm")));
  t.diagnostic(`${length} bytes with gzip`);
  assert.ok(length < 3e6);
});

test("a source is a hub id, a model's page or a folder's URL", async () => {
  for (const source of [" a/b.c ", "https://huggingface.co/a/b.c", "https://huggingface.co/a/b.c/tree/main"]) {
    assert.deepEqual(await originOf(source), { kind: "hub", name: "a/b.c", key: "https://huggingface.co/a/b.c/" });
  }
  assert.deepEqual(await originOf("http://h.example/x/y"), { kind: "url", name: "y", key: "http://h.example/x/y/" });
  for (const source of ["", "a b", "a/b/c", "a/..", "file:///x", "http://h.example/x?y", "http://", 7, null]) {
    await assert.rejects(originOf(/** @type {string} */ (source)), { code: "request" }, String(source));
  }
});

test("a source may name a revision and a GGUF model", async () => {
  const page = "https://huggingface.co/a/b";
  for (const [source, name] of [
    ["a/b:Q4_K_M", "a/b:Q4_K_M"],
    ["hf.co/a/b@v1:x/m.gguf", "a/b@v1:x/m.gguf"],
    [`${page}/tree/refs%2Fpr%2F3`, "a/b@refs/pr/3"],
    [`${page}/blob/dev/config.json`, "a/b@dev"],
    [`${page}/resolve/main/m.gguf?download=true`, "a/b:m.gguf"],
    [`${page}?show_file_info=x%2Fm.gguf`, "a/b:x/m.gguf"],
  ]) {
    assert.equal(Object(await originOf(source)).name, name);
    assert.deepEqual(await originOf(name), await originOf(source));
  }
  const expected = { kind: "url", name: "m.gguf", key: "http://h.example/x/", tag: "m.gguf" };
  assert.deepEqual(await originOf("http://h.example/x/m.gguf"), expected);
  for (const source of ["a/b:", "a/b:../m.gguf", "a/b@x?y"])
    await assert.rejects(originOf(source), { code: "request" });
  const listing = await (await remote("owner/name:Q4_K_M")).list();
  assert.deepEqual(listing.find(([file]) => file === WEIGHTS)?.[1], weights.length);
});

test("the hub is held to one commit, and asked for a redirect again only when it has expired", async () => {
  const files = await remote("owner/name");
  assert.equal(await files.length("absent.json"), undefined);
  assert.ok(await files.length("config.json"));
  server.takeBytes();
  assert.deepEqual(await files.read(WEIGHTS, 5, 50), weights.slice(5, 50));
  let refusals = 1;
  server.intercept = (_, response) => refusals-- > 0 && response.writeHead(403).end();
  assert.deepEqual(await files.read(WEIGHTS, 50, 90), weights.slice(50, 90));
  const [hub, storage] = [`/owner/name/resolve/${COMMIT}/${WEIGHTS}`, `/owner/name/${WEIGHTS}`];
  assert.deepEqual(
    server.requests.map(({ path }) => path),
    [hub, storage, storage, storage, hub, storage],
  );
});

test("one redirect serves every range, also from a folder's URL and after it has expired unseen", async () => {
  for (const source of ["owner/name", `${server.url}/owner/name/resolve/main`]) {
    const files = await remote(source);
    await files.length("config.json");
    await files.read(WEIGHTS, 0, 1);
    const readRanges = async () => {
      server.takeBytes();
      const starts = [0, 10, 20, 30];
      const parts = await Promise.all(starts.map((start) => files.read(WEIGHTS, start, start + 10)));
      assert.deepEqual(new Uint8Array(Buffer.concat(parts)), weights.slice(0, 40));
      return server.requests.map(({ path }) => (path.includes("/resolve/") ? "hub" : "storage"));
    };
    assert.deepEqual(await readRanges(), Array(4).fill("storage"));

    // A page sees a refusal without CORS headers as a broken connection.
    let attempts = 0;
    server.intercept = (request, response) => request.url?.endsWith("=any") && ++attempts && response.destroy();
    await readRanges();
    assert.equal(attempts, 4);
    server.intercept = () => undefined;
    assert.deepEqual(await readRanges(), ["hub", ...Array(5).fill("storage")]);
  }
});

test("a rate limit is waited out for as long as the server says", async () => {
  /** @type {number[]} */
  const waits = [];
  const refusals = [{ ratelimit: '"resolvers";r=0;t=0', "retry-after": "99" }, { "retry-after": "0" }];
  server.intercept = (_, response) => refusals.length > 0 && response.writeHead(429, refusals.shift()).end();
  assert.ok(await (await remote("owner/name", (seconds) => waits.push(seconds))).length("config.json"));
  assert.deepEqual(waits, [1, 1]);

  server.intercept = (_, response) => response.writeHead(429, { "retry-after": "3600" }).end();
  await assert.rejects((await remote("owner/name")).length("config.json"), /asks to wait 60 minutes/);
});

test("a 404 that is not the hub's own is a failure and not a missing file", async () => {
  const files = await remote("owner/name");
  assert.equal(await files.length("absent.json"), undefined);
  server.intercept = (_, response) => response.writeHead(404).end();
  await assert.rejects(files.length("generation_config.json"), { code: "download" });
});

test("a complete copy needs no origin for an optional file that it never asked for", async () => {
  const offline = () => Promise.reject(new Error("offline"));
  const origin = { name: "", length: offline, read: offline, names: () => [] };
  const copy = (/** @type {object} */ record) => new KeptFiles(Object(record), origin, () => {});
  const lengths = { "tokenizer.json": 9, "tokenizer_config.json": 9, "generation_config.json": null };
  assert.equal(await copy({ isComplete: true, lengths }).length("added_tokens.json"), undefined);
  await assert.rejects(copy({ isComplete: false, lengths }).length("added_tokens.json"), /offline/);
  await assert.rejects(copy({ isComplete: true, lengths: {} }).length("tokenizer.json"), /offline/);
});

test("a broken connection and a busy server are tried again", async () => {
  const files = await remote(`${server.url}/owner/name`);
  let faults = 2;
  server.intercept = (_, response) => faults-- > 0 && (faults ? response.destroy() : response.writeHead(503).end());
  assert.deepEqual(await files.read(WEIGHTS, 0, 99), weights.slice(0, 99));
});

test("what a server gets wrong is named", async () => {
  const url = `${server.url}/owner/name`;
  const files = await remote(url);
  await files.length(WEIGHTS);
  utimesSync(join(folder, WEIGHTS), 1, 1);
  await assert.rejects(files.read(WEIGHTS, 0, 9), /has changed since this download began/);

  server.intercept = (request) => void delete request.headers.range;
  await assert.rejects((await remote(url)).length(WEIGHTS), /must answer Range requests/);
  assert.equal(new TextDecoder().decode(await (await remote(url)).read("config.json", 0, 2)), '{"');

  server.intercept = (_, response) => response.writeHead(401).end();
  await assert.rejects((await remote("owner/name")).length("config.json"), /is private or gated/);
  server.intercept = (_, response) => response.writeHead(200, { "content-type": "text/html" }).end("<!doctype html>");
  assert.equal(await (await remote(url)).length("chat_template.jinja"), undefined);
});

test("reading ahead gives the right bytes in any order, and in the expected one fetches each once", async () => {
  const random = randomNumbers(2);
  const file = new Uint8Array(Uint32Array.from({ length: 6 << 20 }, (_, index) => index).buffer);
  for (let round = 0; round < 20; round++) {
    let fetched = 0;
    const read = async (/** @type {string} */ _, start = 0, end = 0) => {
      fetched += end - start;
      return file.subarray(start, end);
    };
    const files = new ReadAhead({ name: "", read, length: async () => file.length, names: () => [] });
    const check = async (start = 0, end = 0) => {
      assert.equal(Buffer.compare(await files.read("f", start, end), file.subarray(start, end)), 0);
    };
    const cuts = [0, file.length, ...Array.from({ length: random(9) }, () => random(file.length))].sort(
      (a, b) => a - b,
    );
    const spans = cuts
      .slice(1)
      .map((end, index) => ({ file: "f", start: cuts[index], end }))
      .reverse();
    files.expect([...spans, spans[0]]);
    for (const { start, end } of spans) {
      const middle = start + random(end - start);
      await check(start, middle);
      await check(middle, end);
    }
    assert.equal(fetched, file.length);
    const start = random(file.length);
    await check(start, start + random(file.length - start));
  }
});
