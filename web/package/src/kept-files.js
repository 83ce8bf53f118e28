import { deleteCopy, idOf, save, storedParts } from "./copies.js";
import { STORAGE_FULL } from "./database.js";
import { joined } from "./http.js";

/** @import { Files } from "./bindings.js" */
/** @import { CopyRecord, Piece } from "./copies.js" */

/** Every load for chatting asks for these files. A copy that was made with `text: false` has not. */
const CHAT_FILES = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];

/**
 * Reads from a copy in browser storage, and adds to it what has to come from the origin. If storage fails, it says
 * so once and goes on without.
 * @implements {Files}
 */
export class KeptFiles {
  #record;
  #origin;
  #onFailure;
  #wasComplete;
  #isEmbedder;
  #canRead = true;
  #canWrite = true;
  /** One piece is written while the next is being made. */
  #writing = Promise.resolve();

  /**
   * @param {CopyRecord} record
   * @param {Files} origin is not touched while the copy suffices
   * @param {(error: unknown) => void} onFailure
   * @param {{ isEmbedder?: boolean }} purpose
   */
  constructor(record, origin, onFailure, { isEmbedder = false } = {}) {
    this.#isEmbedder = isEmbedder;
    this.name = origin.name;
    this.gguf = origin.gguf;
    this.#record = record;
    this.#wasComplete = record.isComplete;
    this.#origin = origin;
    this.#onFailure = onFailure;
  }

  /** @type {Files["length"]} */
  async length(file) {
    const { lengths, isComplete } = this.#record;
    if (Object.hasOwn(lengths, file)) return lengths[file] ?? undefined;
    // A later release may read an optional file that this copy never asked for, and the copy must still load offline.
    // An embedder that took its pooling files for absent would give other vectors.
    const isOptional = isComplete && !this.#isEmbedder && !CHAT_FILES.includes(file);
    if (isOptional && CHAT_FILES.every((name) => Object.hasOwn(lengths, name))) return undefined;
    try {
      lengths[file] = (await this.#origin.length(file)) ?? null;
    } catch (error) {
      if (!isOptional) throw error;
    }
    return lengths[file] ?? undefined;
  }

  /** @type {Files["read"]} */
  async read(file, start, end) {
    await this.#writing;
    const parts = this.#canRead ? await storedParts(this.#record, { file, start, end }).catch(this.#giveUp) : [];
    const gaps = [...parts, { start: end }]
      .map((next, index) => ({ file, start: parts[index - 1]?.end ?? start, end: next.start }))
      .filter((gap) => gap.start < gap.end);
    if (gaps.length === 0) return joined(parts.map((part) => part.bytes));

    const bytes = await this.#origin.read(file, start, end);
    this.#write(gaps.map((gap) => ({ ...gap, bytes: bytes.subarray(gap.start - start, gap.end - start) })));
    return bytes;
  }

  names() {
    return this.#origin.names();
  }

  /**
   * Call it once a load has read all that it needs.
   * @returns {Promise<string | null>} the copy's id, if all of that is in it
   */
  async complete() {
    await this.#writing;
    if (!this.#record.isComplete) {
      this.#record.isComplete = true;
      await this.#write([]);
    }
    return this.#canWrite ? idOf(this.#record) : null;
  }

  /** @param {Piece[]} pieces */
  #write(pieces) {
    if (this.#canWrite) this.#writing = save(this.#record, pieces).catch((error) => this.#writeFailed(error));
    return this.#writing;
  }

  /**
   * A copy that there is no room to complete would only keep the storage full.
   * @param {unknown} error
   */
  async #writeFailed(error) {
    const isHopeless = Object(error).message === STORAGE_FULL && !this.#wasComplete;
    if (isHopeless) await deleteCopy(idOf(this.#record)).catch(() => {});
    this.#stopWriting(error);
  }

  /** @param {unknown} error */
  #stopWriting(error) {
    if (this.#canWrite) this.#onFailure(error);
    this.#canWrite = false;
  }

  /** @type {(error: unknown) => Piece[]} */
  #giveUp = (error) => {
    this.#stopWriting(error);
    this.#canRead = false;
    return [];
  };
}
