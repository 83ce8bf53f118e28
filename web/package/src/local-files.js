import { WarpweftError } from "./error.js";

/** @import { Files } from "./bindings.js" */

/**
 * Gives a chosen file's path within the chosen folder. `webkitRelativePath` starts with that folder's own name.
 * @param {File} file
 */
export function pathInFolder(file) {
  return file.webkitRelativePath?.split("/").slice(1).join("/") || file.name;
}

/**
 * The files that the user has opened.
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
    this.#files = new Map(files.map((file) => [pathInFolder(file), file]));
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

  /** @returns {Promise<[string, number][]>} each file's path and size */
  async list() {
    return [...this.#files].map(([path, { size }]) => [path, size]);
  }

  names() {
    return [...this.#files.keys()];
  }
}
