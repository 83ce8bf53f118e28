import { idOf, save, storedParts } from "./copies.js";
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
  #canRead = true;
  #canWrite = true;
  /** One piece is written while the next is being made. */
  #writing = Promise.resolve();

  /**
   * @param {CopyRecord} record
   * @param {Files} origin is not touched while the copy suffices
   * @param {(error: unknown) => void} onFailure
   */
  constructor(record, origin, onFailure) {
    this.name = origin.name;
    this.gguf = origin.gguf;
    this.#record = record;
    this.#origin = origin;
    this.#onFailure = onFailure;
  }

  /** @type {Files["length"]} */
  async length(file) {
    const { lengths, isComplete } = this.#record;
    if (Object.hasOwn(lengths, file)) return lengths[file] ?? undefined;
    // A later release may read an optional file that this copy never asked for, and the copy must still load offline.
    const isOptional = isComplete && !CHAT_FILES.includes(file);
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
    if (this.#canWrite) this.#writing = save(this.#record, pieces).catch((error) => this.#stopWriting(error));
    return this.#writing;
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
