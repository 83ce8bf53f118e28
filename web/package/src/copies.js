// Models in browser storage. A copy is a record, and the pieces of its files that a load has read.
//
// Each piece is written in one transaction with the record, so a load can end at any moment. Pieces do not overlap, and
// their keys are `[id, file, end, start]`, so that the first key past an offset is of the piece that holds it.

import { Database, answer, entries, problemWith } from "./database.js";
import { WarpweftError } from "./error.js";

/** @import { Span } from "./bindings.js" */
/** @import { Origin } from "./origin.js" */
/** @import { Revision } from "./remote-files.js" */
/** @import { Quant } from "./types.js" */

/**
 * @typedef {object} CopyRecord
 * @property {number} version
 * @property {Omit<Origin, "files">} origin
 * @property {Quant} quant
 * @property {number} [formatVersion] of the quantised checkpoint that its pieces are of; 1 if it is absent
 * @property {Revision} revision
 * @property {Record<string, number | null>} lengths of the files; null for one that is not there
 * @property {number} bytes in its pieces; 0 until it is first saved
 * @property {boolean} isComplete
 */

/** @typedef {Span & { bytes: Uint8Array<ArrayBuffer> }} Piece */

const VERSION = 1;
/** The `format_version` of what a conversion to q4 gives. */
const Q4_FORMAT_VERSION = 2;
const database = new Database("warpweft-models", ["copies", "pieces"]);

/** @param {Pick<CopyRecord, "origin" | "quant">} record */
export function idOf({ origin: { key, branch, tag }, quant }) {
  return `${quant} ${key}${branch ? `@${branch}` : ""}${tag ? `:${tag}` : ""}`;
}

/**
 * @param {Origin} origin
 * @param {Quant} quant
 * @returns {CopyRecord}
 */
export function newRecord({ kind, name, key, branch, tag }, quant) {
  const origin = { kind, name, key, branch, tag };
  const revision = { commit: null, stamps: {} };
  const formatVersion = quant === "q4" ? Q4_FORMAT_VERSION : 1;
  return { version: VERSION, origin, quant, formatVersion, revision, lengths: {}, bytes: 0, isComplete: false };
}

/**
 * The record of a copy that is about to be loaded. An incomplete copy in another format is started anew, since the
 * pieces that it lacks can no longer be made.
 * @param {string} id
 */
export async function recordToLoad(id) {
  const record = await findRecord(id);
  if (!record || record.isComplete) return record;
  const fresh = newRecord(record.origin, record.quant);
  if ((record.formatVersion ?? 1) === fresh.formatVersion) return record;
  await deleteCopy(id);
  return fresh;
}

/** @param {unknown} record */
function problemOf(record) {
  return problemWith(record, VERSION, ({ origin, quant, revision, lengths, bytes }) => {
    const texts = [origin?.kind, origin?.name, origin?.key, quant];
    return texts.every((text) => typeof text === "string") && revision?.stamps && lengths && bytes >= 0;
  });
}

/** @type {typeof import("./types.js").listCopies} */
export async function listCopies() {
  return (await database.transact("readonly", entries)).map(([id, record]) => {
    const problem = problemOf(record);
    if (problem) return { id, name: id, quant: "none", bytes: 0, isComplete: false, problem: `it ${problem}` };
    const { origin, quant, bytes, isComplete } = /** @type {CopyRecord} */ (record);
    return { id, name: origin.name, quant, bytes, isComplete, problem };
  });
}

/** @type {typeof import("./types.js").deleteCopy} */
export function deleteCopy(id) {
  return database.transact("readwrite", (copies, pieces) => {
    copies.delete(id);
    // Arrays sort after the names of files.
    pieces.delete(IDBKeyRange.bound([id], [id, []]));
  });
}

/** @param {string} id */
const findRecord = (id) => database.transact("readonly", (copies) => soundRecord(copies, id));

/**
 * @param {IDBObjectStore} copies
 * @param {string} id
 * @returns {Promise<CopyRecord | undefined>}
 */
async function soundRecord(copies, id) {
  const record = await answer(copies.get(id));
  const problem = record !== undefined && problemOf(record);
  if (problem) throw new WarpweftError("storage", `the stored copy ${problem}, and is left as it is`);
  return record;
}

/**
 * Writes the record, and those of `added` that no other tab has written meanwhile.
 * @param {CopyRecord} record
 * @param {Piece[]} added
 */
export async function save(record, added) {
  const id = idOf(record);
  record.bytes = await database.transact("readwrite", async (copies, pieces) => {
    const stored = await soundRecord(copies, id);
    if (record.bytes > 0 && !stored) throw new WarpweftError("storage", "the stored copy was deleted meanwhile");
    let total = stored?.bytes ?? 0;
    for (const { file, start, end, bytes } of added) {
      if (await answer(pieces.getKey([id, file, end, start]))) continue;
      // A view would be stored with all of its buffer.
      pieces.put(bytes.length === bytes.buffer.byteLength ? bytes : bytes.slice(), [id, file, end, start]);
      total += bytes.length;
    }
    copies.put({ ...record, bytes: total, isComplete: record.isComplete || Boolean(stored?.isComplete) }, id);
    return total;
  });
}

/**
 * The stored parts of a span, in order.
 * @param {CopyRecord} record
 * @param {Span} span
 */
export function storedParts(record, { file, start, end }) {
  const id = idOf(record);
  return database.transact("readonly", async (_, pieces) => {
    /** @type {Piece[]} */
    const parts = [];
    for (let reached = start; reached < end;) {
      const key = await answer(pieces.getKey(IDBKeyRange.bound([id, file, reached + 1], [id, file, Infinity])));
      const [, , last, first = Infinity] = /** @type {[string, string, number, number]} */ (key ?? []);
      if (first >= end) break;
      const bytes = await answer(pieces.get([id, file, last, first]));
      if (!(bytes instanceof Uint8Array) || bytes.length !== last - first) {
        throw new WarpweftError("storage", `the stored copy's ${file} is damaged; delete the copy`);
      }
      const part = { file, start: Math.max(first, reached), end: Math.min(last, end) };
      parts.push({
        ...part,
        bytes: /** @type {Piece["bytes"]} */ (bytes).subarray(part.start - first, part.end - first),
      });
      reached = part.end;
    }
    return parts;
  });
}
