// The fixtures with their reference logits, and released models.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { scratchFolder } from "./chromium.js";
import { ROOT } from "./server.js";

export const FIXTURES = join(ROOT, "tests/fixtures");
export const ONE_OF_EACH_FAMILY = ["zaya-native", "nemotron-h-moe", "glm5-base", "sarvam-moe", "ricursive-ripple"];

/** The limits of tests/oracle/check.py, which explains them, as quantiles of the positions' errors. */
const LIMITS = {
  exact: [[1, 2e-4]],
  fast: [
    [0.5, 0.075],
    [0.75, 0.15],
  ],
  q8: [
    [0.5, 0.15],
    [0.75, 0.25],
  ],
};
const MARGIN = 2e-5;

/** @param {string} path */
export function readSafetensors(path) {
  const file = readFileSync(path);
  const dataStart = 8 + Number(file.readBigUInt64LE());
  /** @type {Record<string, { data_offsets: number[] }>} */
  const header = JSON.parse(file.toString("utf8", 8, dataStart));
  delete header.__metadata__;
  return { header, data: file.subarray(dataStart) };
}

/**
 * All that comes before the data.
 * @param {object} header
 */
export function encodeHeader(header) {
  const text = Buffer.from(JSON.stringify(header));
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text]);
}

/** @param {string} fixture */
export function referenceOf(fixture) {
  const { header, data } = readSafetensors(join(FIXTURES, fixture, "expected.safetensors"));
  const bytesOf = (/** @type {string} */ name) => Uint8Array.from(data.subarray(...header[name].data_offsets)).buffer;
  const [logits, margins] = ["logits", "margin"].map((name) => new Float32Array(bytesOf(name)));
  return { ids: [...new Int32Array(bytesOf("input_ids"))], logits, margins };
}

/**
 * A position's error is ‖logits − expected‖ / ‖expected − its mean‖.
 * @param {string} fixture
 * @param {keyof typeof LIMITS} precision
 * @param {number[]} logits
 * @returns {string} the figures
 */
export function assertMatchesReference(fixture, precision, logits) {
  const reference = referenceOf(fixture);
  assert.equal(logits.length, reference.logits.length);
  assert.ok(logits.every(Number.isFinite));
  const width = logits.length / reference.ids.length;
  const errors = reference.ids.flatMap((_, position) => {
    if (precision === "exact" && reference.margins[position] < MARGIN) return [];
    const row = [...reference.logits.subarray(position * width, (position + 1) * width)];
    const mean = row.reduce((sum, logit) => sum + logit) / width;
    const distance = Math.hypot(...row.map((logit, index) => logit - logits[position * width + index]));
    return [distance / Math.hypot(...row.map((logit) => logit - mean))];
  });
  errors.sort((a, b) => a - b);
  const figures = LIMITS[precision].map(([share, limit]) => {
    const error = errors[Math.ceil(share * errors.length) - 1];
    assert.ok(error <= limit, `${fixture}: the ${share} quantile of the errors is ${error}; the limit is ${limit}`);
    return `${share} quantile ${error.toExponential(1)}`;
  });
  return `${fixture}, ${precision}: ${figures.join(", ")}`;
}

/**
 * Has the program that `WARPWEFT` names write a quantised folder.
 * @param {string} model
 * @param {string[]} options
 */
export function quantize(model, ...options) {
  const out = join(scratchFolder(), "quantised");
  const program = process.env.WARPWEFT ?? join(ROOT, "target/debug/warpweft");
  execFileSync(program, ["quantize", "--model", model, "--out", out, ...options], { stdio: "pipe" });
  return out;
}

/**
 * A model's folder in the hub's cache.
 * @param {string} id
 */
export function released(id) {
  const { HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME = join(homedir(), ".cache") } = process.env;
  const cache = HF_HUB_CACHE ?? join(HF_HOME ?? join(XDG_CACHE_HOME, "huggingface"), "hub");
  const repository = join(cache, `models--${id.replace("/", "--")}`);
  const main = join(repository, "refs/main");
  const snapshot = () => join(repository, "snapshots", readFileSync(main, "utf8").trim());
  // Of the commands that download the weights, this is the quickest.
  if (!existsSync(main) || !existsSync(join(snapshot(), "model.safetensors"))) quantize(id, "--quant", "q8");
  return snapshot();
}
