// One request for a range of bytes, tried until it is answered.

import { WarpweftError, describe } from "./error.js";

const ATTEMPTS = 4;
const RETRY_PAUSE_MS = 500;
const SILENCE_MS = 30_000;

/** @typedef {{ response: Response, bytes: Uint8Array<ArrayBuffer> | null }} Answer */

export class Downloader {
  #onBytes;
  /** Requests queue for connections, so one is silent only if all are. */
  #lastHeard = 0;

  /** @param {(count: number) => void} onBytes */
  constructor(onBytes) {
    this.#onBytes = onBytes;
  }

  /**
   * Asks for the bytes from `start` up to `end`. A refusal is an answer too, unless it may pass.
   * @param {string} url
   * @param {number} start
   * @param {number} end
   * @param {number} mostBytes a longer body is not read
   * @returns {Promise<Answer>}
   */
  async get(url, start, end, mostBytes = end - start) {
    for (let attempt = 1; ; attempt++) {
      try {
        return await this.#attempt(url, `bytes=${start}-${end - 1}`, mostBytes);
      } catch (error) {
        if (attempt === ATTEMPTS) throw failure(url, error);
        await new Promise((resolve) => setTimeout(resolve, RETRY_PAUSE_MS * attempt));
      }
    }
  }

  /**
   * @param {string} url
   * @param {string} range
   * @param {number} mostBytes
   * @returns {Promise<Answer>}
   */
  async #attempt(url, range, mostBytes) {
    const controller = new AbortController();
    this.#lastHeard = performance.now();
    const watchdog = setInterval(() => {
      if (performance.now() - this.#lastHeard > SILENCE_MS) controller.abort(new Error("the server is silent"));
    }, 1000);
    try {
      const { signal } = controller;
      // The HTTP cache would keep a second copy.
      const response = await fetch(url, {
        headers: { range },
        cache: "no-store",
        referrerPolicy: "no-referrer",
        signal,
      });
      if (response.status === 429 || response.status >= 500) throw new Error(`the server answers ${response.status}`);
      return { response, bytes: response.ok ? await this.#body(response, mostBytes) : null };
    } finally {
      clearInterval(watchdog);
      controller.abort();
    }
  }

  /**
   * @param {Response} response
   * @param {number} mostBytes
   */
  async #body(response, mostBytes) {
    const reader = response.body?.getReader();
    const parts = [];
    let length = 0;
    for (let part; (part = (await reader?.read())?.value); length += part.length) {
      if (length + part.length > mostBytes) return null;
      parts.push(part);
      this.#lastHeard = performance.now();
      this.#onBytes(part.length);
    }
    return joined(parts);
  }
}

/** @param {Uint8Array<ArrayBuffer>[]} parts */
export function joined(parts) {
  if (parts.length === 1) return parts[0];
  const whole = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let filled = 0;
  for (const part of parts) {
    whole.set(part, filled);
    filled += part.length;
  }
  return whole;
}

/**
 * @param {string} url
 * @param {unknown} error
 */
function failure(url, error) {
  // A browser does not tell a page which of the two it was.
  const unknown = "the connection failed, or the server does not allow this site to read it (CORS)";
  const cause = error instanceof TypeError ? unknown : describe(error).message;
  return new WarpweftError("download", `cannot fetch ${url.split("?")[0]}: ${cause}`);
}
