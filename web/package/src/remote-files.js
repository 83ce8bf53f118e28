import { WarpweftError } from "./error.js";
import { isGguf, isPlainPath } from "./origin.js";

/** @import { Files } from "./bindings.js" */
/** @import { Downloader } from "./http.js" */
/** @import { Origin } from "./origin.js" */

/**
 * What keeps one download, however often it is resumed, to one version of a model.
 * @typedef {object} Revision
 * @property {string | null} commit on the hub
 * @property {Record<string, string>} stamps elsewhere: each file's length and validator
 * @property {string} [gguf] the GGUF file that was chosen, or its first part
 */

/**
 * @typedef {object} RemoteFile
 * @property {number} length
 * @property {boolean} isRedirected whether its bytes are at another URL, as the hub's are in its storage
 * @property {Promise<string | undefined>} [storageUrl] that URL, kept since the hub limits how often it may be asked
 * @property {number} [storageFailures] how many such URLs in a row have failed
 * @property {Uint8Array<ArrayBuffer>} [whole] if the server sent all of it at once
 */

/** The engine's limit for the files that are not weights. */
const LARGEST_SIDE_FILE_BYTES = 256 << 20;
/** After so many storage URLs in a row have failed, every read of the file goes through the redirect. */
const MAX_STORAGE_FAILURES = 3;

/**
 * A model on the hub, or a folder on any server.
 * @implements {Files}
 */
export class RemoteFiles {
  #origin;
  #revision;
  #downloader;
  /** @type {Map<string, Promise<RemoteFile | undefined>>} */
  #files = new Map();
  /** Whether the server has marked a 404 as the hub does for a file that a commit lacks. */
  #marksMissingFiles = false;

  /**
   * @param {Origin} origin
   * @param {Revision} revision is filled in as files are found
   * @param {Downloader} downloader
   */
  constructor(origin, revision, downloader) {
    this.name = origin.name;
    this.#origin = origin;
    this.#revision = revision;
    this.#downloader = downloader;
  }

  /** @type {Files["length"]} */
  async length(file) {
    return (await this.#find(file))?.length;
  }

  /** @type {Files["read"]} */
  async read(file, start, end) {
    const found = await this.#find(file);
    if (!found) throw this.#changed(file);
    if (found.whole || start === end) return found.whole?.slice(start, end) ?? new Uint8Array();
    const fromStorage = await this.#readFromStorage(file, found, start, end);
    const { response, bytes } = fromStorage ?? (await this.#downloader.get(this.#url(file), start, end));
    if (!response.ok) throw this.#refusal(this.#url(file), response);
    const range = contentRange(response);
    this.#checkStamp(file, range?.length ?? found.length, response);
    if (bytes?.length !== end - start || range?.start !== start) throw this.#withoutRanges(file);
    return bytes;
  }

  /**
   * Lists a repository on the hub. Nothing else can be listed.
   * @returns {Promise<[string, number][]>} each file's path and size
   */
  async list() {
    const { kind, name, key, branch } = this.#origin;
    if (kind !== "hub") return [];
    const [id] = name.split(/[@:]/);
    const revision = this.#revision.commit ?? branch;
    const path = revision ? `${id}/revision/${encodeURIComponent(revision)}` : id;
    const url = `${key.slice(0, -id.length - 1)}api/models/${path}?blobs=true`;
    const { response, bytes } = await this.#downloader.getWhole(url, LARGEST_SIDE_FILE_BYTES);
    if (!response.ok) throw this.#refusal(url, response);
    try {
      /** @type {{ sha: string, siblings: { rfilename: string, size?: number }[] }} */
      const { sha, siblings } = JSON.parse(new TextDecoder().decode(bytes ?? undefined));
      if (/^[0-9a-f]{40,64}$/.test(sha)) this.#revision.commit ??= sha;
      return siblings.filter(({ rfilename }) => isPlainPath(rfilename)).map((it) => [it.rfilename, it.size ?? 0]);
    } catch {
      throw new WarpweftError("download", `${url} does not answer as the hub does`);
    }
  }

  names() {
    return [];
  }

  /** @param {string} file */
  #url(file) {
    const { kind, key, branch = "main" } = this.#origin;
    const revision = this.#revision.commit ?? encodeURIComponent(branch);
    return kind === "hub" ? `${key}resolve/${revision}/${file}` : key + file;
  }

  /** @param {string} file */
  #find(file) {
    if (!this.#files.has(file)) this.#files.set(file, this.#probe(file));
    return this.#files.get(file);
  }

  /**
   * @param {string} file
   * @returns {Promise<RemoteFile | undefined>}
   */
  async #probe(file) {
    const isWeights = file.endsWith(".safetensors") || isGguf(file);
    const inStorage = isWeights && this.#revision.commit && (await this.#probeStorage(file));
    if (inStorage) return inStorage;

    const mostBytes = isWeights ? 1 : LARGEST_SIDE_FILE_BYTES;
    const { response, bytes } = await this.#downloader.get(this.#url(file), 0, 1, mostBytes);
    const { status, headers, redirected } = response;
    // Servers of single-page applications answer every path with the page, and S3 hides what is missing behind 403.
    const isPage = response.ok && headers.get("content-type")?.startsWith("text/html");
    const isHidden = status === 403 && this.#origin.kind === "url" && file !== "config.json";
    if (headers.get("x-error-code") === "RevisionNotFound") {
      throw new WarpweftError("model", `${this.name} names no branch, tag or commit that the hub has`);
    }
    if (status === 404) this.#checkAbsence(file, response);
    if (status === 404 || isPage || isHidden) return undefined;
    // Only an empty file has no first byte.
    if (status === 416) return { length: 0, isRedirected: false };
    if (!response.ok) throw this.#refusal(this.#url(file), response);
    if (this.#origin.kind === "hub") this.#revision.commit ??= headers.get("x-repo-commit");

    const whole = status === 200 && bytes ? bytes : undefined;
    const length = whole?.length ?? contentRange(response)?.length;
    if (length === undefined) throw this.#withoutRanges(file);
    this.#checkStamp(file, length, response);
    return { length, isRedirected: redirected, whole };
  }

  /**
   * Finds a large file on the hub and its storage URL with one request, if the server allows that.
   * @param {string} file
   * @returns {Promise<RemoteFile | undefined>}
   */
  async #probeStorage(file) {
    const response = await this.#downloader.head(this.#url(file)).catch(() => undefined);
    const length = Number(response?.headers.get("content-length"));
    if (!response?.ok || !response.redirected || !length) return undefined;
    return { length, isRedirected: true, storageUrl: Promise.resolve(response.url) };
  }

  /**
   * Makes one attempt to read from where the file's redirect leads. The hub signs a redirect for the range that was
   * asked for, so the URL must come from a request without one. It expires, and the next read then gets another.
   * @param {string} file
   * @param {RemoteFile} found
   * @param {number} start
   * @param {number} end
   */
  async #readFromStorage(file, found, start, end) {
    const isWholeFile = end - start === found.length;
    const hasGivenUp = (found.storageFailures ?? 0) >= MAX_STORAGE_FAILURES;
    if (!found.isRedirected || hasGivenUp || (isWholeFile && !found.storageUrl)) return undefined;
    const storageUrl = (found.storageUrl ??= this.#downloader.head(this.#url(file)).then(
      (response) => (response.redirected ? response.url : undefined),
      () => undefined,
    ));
    const url = await storageUrl;
    // A refusal may come without the headers that let a page see it, and then looks like a broken connection.
    const answer = url ? await this.#downloader.getOnce(url, start, end).catch(() => undefined) : undefined;
    if (answer?.response.ok) {
      found.storageFailures = 0;
      return answer;
    }
    // Of the reads that shared this URL, only the first gives it up.
    if (found.storageUrl === storageUrl) {
      found.storageUrl = undefined;
      found.storageFailures = (found.storageFailures ?? 0) + 1;
    }
    return undefined;
  }

  /**
   * A stored copy remembers which files are missing, so a 404 from a proxy must not pass for the hub's own.
   * @param {string} file
   * @param {Response} response
   */
  #checkAbsence(file, response) {
    if (response.headers.get("x-error-code") === "EntryNotFound") this.#marksMissingFiles = true;
    else if (this.#marksMissingFiles) throw this.#refusal(this.#url(file), response);
  }

  /**
   * @param {string} file
   * @param {number} length
   * @param {Response} response
   */
  #checkStamp(file, length, { headers }) {
    if (this.#revision.commit) return;
    const stamp = `${length} ${headers.get("etag") ?? headers.get("last-modified")}`;
    if ((this.#revision.stamps[file] ??= stamp) !== stamp) throw this.#changed(file);
  }

  /** @param {string} file */
  #changed(file) {
    const advice = "delete what was downloaded of it, and load it again";
    return new WarpweftError("model", `${this.#url(file)} has changed since this download began; ${advice}`);
  }

  /** @param {string} file */
  #withoutRanges(file) {
    const needs = "its server must answer Range requests and, to another site, expose the Content-Range header";
    return new WarpweftError("model", `${this.#url(file)} cannot be read in parts; ${needs}`);
  }

  /**
   * @param {string} url
   * @param {Response} response
   */
  #refusal(url, { status }) {
    if (this.#origin.kind === "hub" && (status === 401 || status === 403)) {
      const advice = "check the id, or accept its terms on the hub and give that account's token";
      return new WarpweftError("model", `${this.name} is not on the hub, or is private or gated; ${advice}`);
    }
    return new WarpweftError("download", `cannot fetch ${url}: the server answers ${status}`);
  }
}

/** @param {Response} response */
function contentRange({ status, headers }) {
  const match = status === 206 && /^bytes (\d+)-\d+\/(\d+)$/.exec(headers.get("content-range") ?? "");
  return match ? { start: Number(match[1]), length: Number(match[2]) } : null;
}
