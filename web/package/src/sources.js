// Puts together the way that a model's bytes take:
//
//     RemoteFiles or LocalFiles → ReadAhead → Conversion → KeptFiles → the engine

import { Conversion } from "./bindings.js";
import { findRecord, idOf, newRecord } from "./copies.js";
import { WarpweftError } from "./error.js";
import { KeptFiles } from "./kept-files.js";
import { LocalFiles } from "./local-files.js";
import { ReadAhead } from "./read-ahead.js";
import { RemoteFiles } from "./remote-files.js";

/** @import { Files } from "./bindings.js" */
/** @import { CopyRecord } from "./copies.js" */
/** @import { Origin, originOf } from "./origin.js" */
/** @import { Quant } from "./types.js" */

/** @typedef {Awaited<ReturnType<typeof originOf>>} Source */
/**
 * @typedef {object} Listeners
 * @property {(count: number) => void} onBytes
 * @property {(seconds: number) => void} onRateLimit
 * @property {(error: unknown) => void} onWarning
 */

/**
 * A model's files as they would be if it were stored as `quant`.
 * @param {Source} source
 * @param {{ quant: Quant, keep: boolean }} options
 * @param {Listeners} listeners
 * @returns {Promise<Files>}
 */
export async function openFiles(source, { quant, keep }, listeners) {
  const { onWarning } = listeners;
  if (source.kind === "copy") {
    const record = await findRecord(source.id);
    if (!record) throw new WarpweftError("model", "the copy is no longer in browser storage; load the model anew");
    return new KeptFiles(record, converted(record.origin, record, listeners), onWarning);
  }
  const fresh = newRecord(source, quant);
  const record = keep && (await findRecord(idOf(fresh)).then((stored) => stored ?? fresh, onWarning));
  const files = converted(source, record || fresh, listeners);
  return record ? new KeptFiles(record, files, onWarning) : files;
}

/**
 * The origin is opened when it is first read from.
 * @param {Origin} origin
 * @param {CopyRecord} record
 * @param {Listeners} listeners
 * @returns {Files}
 */
function converted(origin, { quant, revision }, { onBytes, onRateLimit }) {
  const { kind, name, files } = origin;
  const open = async () => {
    if (kind === "folder" && !files) {
      throw new WarpweftError("model", `the stored copy of ${name} lacks a part; open its folder again`);
    }
    const original = new ReadAhead(
      files ? new LocalFiles(name, files) : new RemoteFiles(origin, revision, onBytes, onRateLimit),
    );
    const conversion = await Conversion.open(original, quant);
    original.expect(conversion.readingOrder());
    return conversion;
  };
  /** @type {Promise<Conversion> | undefined} */
  let conversion;
  return {
    name,
    length: async (file) => (await (conversion ??= open())).length(file),
    read: async (file, start, end) => (await (conversion ??= open())).read(file, start, end),
    names: () => [],
  };
}
