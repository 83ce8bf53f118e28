// A model that the user has picked, with what this browser already holds of it.

import { catalogueId } from "../package/src/bindings.js";
import { idOf } from "../package/src/copies.js";
import { originOf } from "../package/src/origin.js";

/** @import { Copy, Inspection, ModelSource } from "../package/src/types.js" */

/**
 * @typedef {object} Candidate
 * @property {ModelSource} source
 * @property {string} name
 * @property {Inspection} inspection
 * @property {boolean} isRemote
 * @property {number} downloadBytes 0 if it is not known
 * @property {(Inspection["formats"][number] & { copyId: string, copy?: Copy })[]} formats those that can be chosen
 */

/**
 * @param {ModelSource} source
 * @param {Inspection} inspection
 * @param {{ copies: Copy[], hub?: string }} surroundings
 * @returns {Promise<Candidate>}
 */
export async function candidateOf(source, inspection, { copies, hub }) {
  const isShortName = typeof source === "string" && !source.includes("/");
  const origin = await originOf((isShortName && catalogueId(source)) || source, hub);
  const usable = (/** @type {string} */ id) => copies.find((copy) => copy.id === id && !copy.problem);
  if (origin.kind === "copy") {
    const copy = usable(origin.id);
    if (!copy) throw new Error("it is no longer in this browser");
    // A copy can only be loaded in the format that it has.
    const formats = [{ ...inspection.formats[0], quant: copy.quant, copyId: copy.id, copy }];
    return { source, name: copy.name, inspection, isRemote: true, downloadBytes: 0, formats };
  }
  const formats = inspection.formats.map((format) => {
    const copyId = idOf({ origin, quant: format.quant });
    return { ...format, copyId, copy: usable(copyId) };
  });
  const isRemote = origin.kind !== "folder";
  const downloadBytes = isRemote ? formats[0].weightBytes : 0;
  return { source, name: origin.name, inspection, isRemote, downloadBytes, formats };
}
