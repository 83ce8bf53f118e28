// Puts together the way that a model's bytes take:
//
//     RemoteFiles or LocalFiles → ReadAhead → Conversion → KeptFiles → the engine

import { Conversion, chooseGguf } from "./bindings.js";
import { idOf, newRecord, recordToLoad } from "./copies.js";
import { WarpweftError } from "./error.js";
import { Downloader } from "./http.js";
import { KeptFiles } from "./kept-files.js";
import { LocalFiles } from "./local-files.js";
import { isGguf } from "./origin.js";
import { ReadAhead } from "./read-ahead.js";
import { RemoteFiles } from "./remote-files.js";

/** @import { Files } from "./bindings.js" */
/** @import { CopyRecord } from "./copies.js" */
/** @import { DownloadListeners } from "./http.js" */
/** @import { Access, Origin, originOf } from "./origin.js" */
/** @import { Quant } from "./types.js" */

/** @typedef {Awaited<ReturnType<typeof originOf>>} Source */

/**
 * A model's files as they would be if it were stored as `quant`.
 * @param {Source} source
 * @param {{ quant: Quant, keep: boolean, access: Access, gpuMemory?: number, isEmbedder: boolean }} options
 * @param {DownloadListeners & { onWarning: (error: unknown) => void }} listeners
 * @returns {Promise<Files>}
 */
export async function openFiles(source, { quant, keep, access, ...purpose }, { onWarning, ...listeners }) {
  const downloader = new Downloader(listeners, access);
  if (source.kind === "copy") {
    const record = await recordToLoad(source.id);
    if (!record) throw new WarpweftError("model", "the copy is no longer in browser storage; load the model anew");
    return new KeptFiles(record, await converted(record.origin, record, downloader, purpose), onWarning, purpose);
  }
  const fresh = newRecord(source, quant);
  const record = keep && (await recordToLoad(idOf(fresh)).then((stored) => stored ?? fresh, onWarning));
  const files = await converted(source, record || fresh, downloader, purpose);
  return record ? new KeptFiles(record, files, onWarning, purpose) : files;
}

/**
 * The origin of a stored copy is opened when it is first read from. Any other is opened at once, which shows whether
 * it is a GGUF model.
 * @param {Origin} origin
 * @param {CopyRecord} record
 * @param {Downloader} downloader
 * @param {{ gpuMemory?: number, isEmbedder: boolean }} purpose
 * @returns {Promise<Files>}
 */
async function converted(origin, { quant, revision, bytes }, downloader, { gpuMemory, isEmbedder }) {
  const { kind, name, files, tag } = origin;
  const open = async () => {
    if (kind === "folder" && !files) {
      throw new WarpweftError("model", `the stored copy of ${name} lacks a part; open its folder again`);
    }
    const found = files ? new LocalFiles(name, files) : new RemoteFiles(origin, revision, downloader);
    const convert = async () => {
      const original = new ReadAhead(found, revision.gguf);
      const conversion = await Conversion.open(original, quant, isEmbedder);
      original.expect(conversion.readingOrder());
      return conversion;
    };
    const choose = (/** @type {[string, number][]} */ files) =>
      chooseGguf({ place: tag ? name.slice(0, -tag.length - 1) : name, files, tag, budget: gpuMemory });

    // A file's own name needs no listing.
    if (tag) revision.gguf ??= isGguf(tag) ? tag : choose(await found.list());
    if (tag && !revision.gguf) throw new WarpweftError("model", `${name} is in a repository that has no GGUF files`);
    if (revision.gguf) return convert();
    return convert().catch(async (error) => {
      // What is not in the Hugging Face layout may be in GGUF files.
      const listing = Object(error).code === "model" ? await found.list().catch(() => []) : [];
      if (!listing.some(([file]) => /^[^/]*\.safetensors$/.test(file))) revision.gguf = choose(listing);
      if (!revision.gguf) throw error;
      return convert();
    });
  };
  let conversion = bytes === 0 ? open() : undefined;
  await conversion;
  return {
    name,
    // A quantised copy is in safetensors, whatever it was made from.
    gguf: quant === "none" ? revision.gguf : undefined,
    length: async (file) => (await (conversion ??= open())).length(file),
    read: async (file, start, end) => (await (conversion ??= open())).read(file, start, end),
    names: () => [],
  };
}
