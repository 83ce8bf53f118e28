// IndexedDB with promises, and with errors that say what to do.

import { WarpweftError, describe } from "./error.js";

export const STORAGE_FULL = "browser storage is full";

export class Database {
  #name;
  #stores;
  /** @type {Promise<IDBDatabase> | undefined} */
  #connection;

  /**
   * @param {string} name
   * @param {string[]} stores
   */
  constructor(name, stores) {
    this.#name = name;
    this.#stores = stores;
  }

  /**
   * Runs `work` on the stores in one transaction, of which all or nothing is written. It may await only `answer`s.
   * @template T
   * @param {IDBTransactionMode} mode
   * @param {(...stores: IDBObjectStore[]) => T | Promise<T>} work
   * @returns {Promise<T>}
   */
  async transact(mode, work) {
    try {
      const transaction = (await (this.#connection ??= this.#open())).transaction(this.#stores, mode);
      const committed = new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
      });
      const run = async () => work(...this.#stores.map((name) => transaction.objectStore(name)));
      const result = run().catch((error) => {
        if (!transaction.error) transaction.abort();
        throw error;
      });
      return (await Promise.all([result, committed]))[0];
    } catch (error) {
      throw error instanceof WarpweftError ? error : new WarpweftError("storage", explain(error));
    }
  }

  async #open() {
    const request = indexedDB.open(this.#name, 1);
    request.onupgradeneeded = () => this.#stores.forEach((name) => request.result.createObjectStore(name));
    const connection = await answer(request);
    // Another tab wants to upgrade or delete it, or the user cleared the site's data.
    connection.onversionchange = connection.onclose = () => {
      connection.close();
      this.#connection = undefined;
    };
    return connection;
  }
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
export function answer(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * @param {IDBObjectStore} store
 * @returns {Promise<[string, unknown][]>} its keys, each with its record
 */
export async function entries(store) {
  const [keys, records] = await Promise.all([answer(store.getAllKeys()), answer(store.getAll())]);
  return keys.map((key, index) => [String(key), records[index]]);
}

/**
 * Why a stored record must be left as it is, or null if it can be used.
 * @param {any} record
 * @param {number} version the one that this release writes
 * @param {(record: any) => boolean} isSound
 */
export function problemWith(record, version, isSound) {
  if (record?.version > version) return "was saved by a newer release of warpweft";
  return record?.version === version && isSound(record) ? null : "is damaged";
}

/** @param {unknown} error */
function explain(error) {
  const { name } = Object(error);
  if (name === "QuotaExceededError") return STORAGE_FULL;
  if (name === "VersionError") return "browser storage was set up by a newer release of warpweft";
  return `browser storage cannot be used: ${describe(error).message}`;
}
