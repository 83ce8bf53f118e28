import { idOf, save, storedParts } from "./copies.js";
import { joined } from "./http.js";

/** @import { Files } from "./bindings.js" */
/** @import { CopyRecord, Piece } from "./copies.js" */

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
    this.#record = record;
    this.#origin = origin;
    this.#onFailure = onFailure;
  }

  /** @type {Files["length"]} */
  async length(file) {
    const { lengths } = this.#record;
    if (!Object.hasOwn(lengths, file)) lengths[file] = (await this.#origin.length(file)) ?? null;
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
