// Requests for a file or a range of it, tried until they are answered.

import { WarpweftError, describe } from "./error.js";

/** @import { Access } from "./origin.js" */

const MAX_ATTEMPTS = 4;
const RETRY_PAUSE_MS = 500;
/** After so long without a byte the connection is reported as lost, and after the longer time it is made again. */
const SUSPECT_SILENCE_MS = 8000;
const LONGEST_SILENCE_MS = 20_000;
/**
 * The seconds to wait after each 429 that does not say how long, or does not let a page see it. Together they outlast
 * the five minutes over which the hub counts requests.
 */
const RATE_LIMIT_PAUSES = [1, 2, 4, 8, 16, 32, 60, 60, 60, 60];
/** A longer wait is reported as a failure, since it would look like a hang. */
const MAX_RATE_LIMIT_SECONDS = 15 * 60;

/** @typedef {{ response: Response, bytes: Uint8Array<ArrayBuffer> | null }} Answer */

/**
 * @typedef {object} DownloadListeners
 * @property {(count: number) => void} [onBytes]
 * @property {(seconds: number) => void} [onRateLimit] is told how long a request now waits for the server's rate limit
 * @property {() => void} [onSilence] is told, again and again, that requests wait and nothing arrives
 */

export class Downloader {
  #listeners;
  #access;
  /** Requests queue for connections, so one is silent only if all are. */
  #lastHeard = 0;

  /**
   * @param {DownloadListeners} listeners
   * @param {Access} [access]
   */
  constructor(listeners, access) {
    this.#listeners = listeners;
    this.#access = access;
  }

  /**
   * Asks for the bytes from `start` up to `end`. A refusal is an answer too, unless it may pass.
   * @param {string} url
   * @param {number} start
   * @param {number} end
   * @param {number} mostBytes a longer body is not read
   * @returns {Promise<Answer>}
   */
  get(url, start, end, mostBytes = end - start) {
    return this.#withRetries(url, () => this.getOnce(url, start, end, mostBytes));
  }

  /**
   * Does what `get` does, but makes only one attempt.
   * @param {string} url
   * @param {number} start
   * @param {number} end
   * @param {number} mostBytes
   */
  getOnce(url, start, end, mostBytes = end - start) {
    return this.#attempt(url, { headers: { range: `bytes=${start}-${end - 1}` } }, mostBytes);
  }

  /**
   * Asks for all of something small.
   * @param {string} url
   * @param {number} mostBytes
   */
  getWhole(url, mostBytes) {
    return this.#withRetries(url, () => this.#attempt(url, {}, mostBytes));
  }

  /**
   * Asks about a whole file. The response's `url` is where the redirects ended.
   * @param {string} url
   */
  async head(url) {
    return (await this.#withRetries(url, () => this.#attempt(url, { method: "HEAD" }, 0))).response;
  }

  /**
   * @param {string} url
   * @param {() => Promise<Answer>} attempt
   */
  async #withRetries(url, attempt) {
    let [failures, waits] = [0, 0];
    for (;;) {
      /** @type {unknown} */
      let cause;
      /** @type {number | undefined} */
      let seconds;
      try {
        const answer = await attempt();
        const { status } = answer.response;
        if (status !== 408 && status !== 429 && status < 500) return answer;
        cause = new Error(`the server is busy or out of order (it answers ${status}); try again in a few minutes`);
        seconds = requestedWait(answer.response) ?? (status === 429 ? RATE_LIMIT_PAUSES[waits] : undefined);
      } catch (error) {
        cause = error;
      }
      if (seconds !== undefined && seconds > MAX_RATE_LIMIT_SECONDS) {
        throw failure(url, new Error(`the server asks to wait ${Math.round(seconds / 60)} minutes; try again then`));
      }
      if (seconds !== undefined && waits++ < RATE_LIMIT_PAUSES.length) {
        this.#listeners.onRateLimit?.(seconds);
        await sleep(1000 * seconds);
      } else if (++failures < MAX_ATTEMPTS) {
        await sleep(RETRY_PAUSE_MS * failures);
      } else {
        throw failure(url, cause);
      }
    }
  }

  /**
   * @param {string} url
   * @param {RequestInit} request
   * @param {number} mostBytes
   * @returns {Promise<Answer>}
   */
  async #attempt(url, request, mostBytes) {
    const controller = new AbortController();
    this.#lastHeard = performance.now();
    const watchdog = setInterval(() => {
      const silence = performance.now() - this.#lastHeard;
      if (silence > SUSPECT_SILENCE_MS) this.#listeners.onSilence?.();
      if (silence > LONGEST_SILENCE_MS) controller.abort(new Error("the connection was lost. Check your connection"));
    }, 1000);
    try {
      const { signal } = controller;
      const headers = new Headers(request.headers);
      // A browser drops this header when a redirect leads to another site, as the hub's do to its storage.
      const { hub, token } = this.#access ?? {};
      if (hub && token && url.startsWith(hub)) headers.set("authorization", `Bearer ${token}`);
      // The HTTP cache would keep a second copy.
      const response = await fetch(url, {
        ...request,
        headers,
        cache: "no-store",
        referrerPolicy: "no-referrer",
        signal,
      });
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
      this.#listeners.onBytes?.(part.length);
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
 * Gives the seconds that a refusal asks to wait, and one more since the server rounds. A `RateLimit` header such as
 * `"resolvers";r=0;t=55` says that a quota has `r` requests left and resets in `t` seconds.
 * @param {Response} response
 */
function requestedWait({ status, headers }) {
  const quota = status === 429 && /;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get("ratelimit") ?? "");
  const wait = quota ? quota[1] : (headers.get("retry-after") ?? "");
  const seconds = /^\d+$/.test(wait) ? Number(wait) : Math.ceil((Date.parse(wait) - Date.now()) / 1000);
  return seconds >= 0 ? seconds + 1 : undefined;
}

/** @param {number} milliseconds */
function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/**
 * @param {string} url
 * @param {unknown} error
 */
function failure(url, error) {
  // A browser does not tell a page which of the two it was.
  const unknown =
    "the connection failed, or the server does not allow this site to read it (CORS). Check your connection";
  const cause = error instanceof TypeError ? unknown : describe(error).message;
  return new WarpweftError("download", `cannot fetch ${url.split("?")[0]}: ${cause}`);
}
