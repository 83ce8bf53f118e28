import { WarpweftError } from "./error.js";

/** @import { Files } from "./bindings.js" */

/**
 * The files of a folder that the user has opened.
 * @implements {Files}
 */
export class LocalFiles {
  #files;

  /**
   * @param {string} name
   * @param {File[]} files
   */
  constructor(name, files) {
    this.name = name;
    this.#files = new Map(files.map((file) => [file.name, file]));
  }

  /** @type {Files["length"]} */
  async length(file) {
    return this.#files.get(file)?.size;
  }

  /** @type {Files["read"]} */
  async read(file, start, end) {
    try {
      return new Uint8Array(await /** @type {File} */ (this.#files.get(file)).slice(start, end).arrayBuffer());
    } catch {
      throw new WarpweftError("model", `${file} was changed or moved after it was chosen; open its folder again`);
    }
  }

  names() {
    return [...this.#files.keys()];
  }
}
