import { joined } from "./http.js";

/** @import { Files, Span } from "./bindings.js" */

/** @typedef {Span & { unread: number, bytes?: Promise<Uint8Array<ArrayBuffer>> }} Chunk */

const CHUNK_BYTES = 4 << 20;
const CHUNKS_AHEAD = 8;
/** Norms and scales may be read several times, and are too small to be worth forgetting. */
const LARGEST_REMEMBERED_BYTES = 64 << 10;

/**
 * Fetches what a loader will ask for next while it works on what it has, so that it does not wait a round trip for
 * each tensor. Any other order of reading is only slower.
 * @implements {Files}
 */
export class ReadAhead {
  #files;
  /** @type {Chunk[]} in the order of reading */
  #chunks = [];

  /**
   * @param {Files} files
   * @param {string} [gguf] the one of them that is the model
   */
  constructor(files, gguf) {
    this.name = files.name;
    this.gguf = gguf;
    this.#files = files;
  }

  /** @param {Span[]} spans in the order of reading; they are equal or do not overlap */
  expect(spans) {
    for (const { file, start, end } of new Map(spans.map((span) => [`${span.start} ${span.file}`, span])).values()) {
      for (let first = start; first < end; first += CHUNK_BYTES) {
        const last = Math.min(end, first + CHUNK_BYTES);
        this.#chunks.push({ file, start: first, end: last, unread: last - first });
      }
    }
  }

  /** @type {Files["read"]} */
  async read(file, start, end) {
    const first = this.#chunks.findIndex((chunk) => chunk.file === file && chunk.start <= start && start < chunk.end);
    const wanted = [];
    let reached = start;
    for (let index = first; reached < end; index++) {
      const chunk = this.#chunks[index];
      if (chunk?.file !== file || chunk.start > reached || chunk.end <= reached)
        return this.#files.read(file, start, end);
      wanted.push(chunk);
      reached = chunk.end;
    }
    const parts = wanted.map((chunk) => this.#take(chunk, Math.max(start, chunk.start), Math.min(end, chunk.end)));
    const next = first + wanted.length;
    for (const chunk of this.#chunks.slice(next, next + CHUNKS_AHEAD)) {
      // Whoever needs it will hear of a failure.
      if (chunk.unread > 0) this.#fetch(chunk).catch(() => {});
    }
    return joined(await Promise.all(parts));
  }

  /** @type {Files["length"]} */
  length(file) {
    return this.#files.length(file);
  }

  names() {
    return this.#files.names();
  }

  /** @param {Chunk} chunk */
  #fetch(chunk) {
    return (chunk.bytes ??= this.#files.read(chunk.file, chunk.start, chunk.end));
  }

  /**
   * @param {Chunk} chunk
   * @param {number} start
   * @param {number} end
   */
  async #take(chunk, start, end) {
    const bytes = this.#fetch(chunk);
    chunk.unread -= end - start;
    if (chunk.unread <= 0 && chunk.end - chunk.start > LARGEST_REMEMBERED_BYTES) chunk.bytes = undefined;
    return (await bytes).subarray(start - chunk.start, end - chunk.start);
  }
}
