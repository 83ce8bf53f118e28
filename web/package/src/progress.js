/** @import { Progress } from "./types.js" */

const REPORT_MS = 100;
/** Only the recent pace counts, since a resumed load starts with what is stored. */
const PACE_WINDOW_MS = 20_000;
const SHORTEST_WINDOW_MS = 1000;

/** @returns {Progress} */
export function noProgress() {
  const counts = { loadedBytes: 0, totalBytes: 0, downloadedBytes: 0 };
  return { ...counts, secondsLeft: null, rateLimitedUntil: null, isConnectionLost: false };
}

/** Gathers a load's counts, estimates the time left, and reports ten times a second at most. */
export class ProgressMeter {
  #report;
  /** @type {Progress} */
  #progress = noProgress();
  /** @type {{ at: number, bytes: number }[]} */
  #samples = [];
  #reportedAt = -Infinity;

  /** @param {(progress: Progress) => void} report */
  constructor(report) {
    this.#report = report;
  }

  /** @param {number} count */
  downloaded(count) {
    if (this.#progress.downloadedBytes === 0 || this.#progress.isConnectionLost) this.#samples = [];
    this.#progress.isConnectionLost = false;
    this.#progress.downloadedBytes += count;
    this.#reportIfDue();
  }

  silent() {
    Object.assign(this.#progress, { secondsLeft: null, isConnectionLost: true });
    this.#reportIfDue();
  }

  /** @param {number} seconds how long the download waits for the server's rate limit */
  rateLimited(seconds) {
    this.#progress.rateLimitedUntil = Date.now() + 1000 * seconds;
    this.#report(this.#progress);
  }

  /**
   * @param {number} loadedBytes
   * @param {number} totalBytes
   */
  loaded(loadedBytes, totalBytes) {
    const now = performance.now();
    this.#samples.push({ at: now, bytes: loadedBytes });
    while (now - this.#samples[1]?.at > PACE_WINDOW_MS) this.#samples.shift();
    const [elapsed, gained] = [now - this.#samples[0].at, loadedBytes - this.#samples[0].bytes];
    const hasPace = elapsed >= SHORTEST_WINDOW_MS && gained > 0;
    const secondsLeft = hasPace ? ((totalBytes - loadedBytes) * elapsed) / gained / 1000 : null;
    Object.assign(this.#progress, { loadedBytes, totalBytes, secondsLeft });
    if (loadedBytes === totalBytes) this.#reportedAt = -Infinity;
    this.#reportIfDue();
  }

  #reportIfDue() {
    if (performance.now() - this.#reportedAt < REPORT_MS) return;
    this.#reportedAt = performance.now();
    if (Date.now() >= (this.#progress.rateLimitedUntil ?? 0)) this.#progress.rateLimitedUntil = null;
    this.#report(this.#progress);
  }
}
