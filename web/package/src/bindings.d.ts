// What src/web/ exports. `scripts/web` builds bindings.js and its wasm file.

import type {
  CatalogueEntry,
  CheckResult,
  DeviceOptions,
  GpuReport,
  Inspection,
  LoadOptions,
  Model,
  Quant,
  Sampling,
} from "./types.js";

/** Named files that can be read in ranges. */
export interface Files {
  readonly name: string;
  /** The GGUF file that is the model, or one of its parts. */
  readonly gguf?: string;
  /** Undefined if there is no such file. */
  length(file: string): Promise<number | undefined>;
  /** The bytes from `start` up to `end`. */
  read(file: string, start: number, end: number): Promise<Uint8Array<ArrayBuffer>>;
  /** As far as they can be listed. */
  names(): string[];
}

export interface Span {
  file: string;
  start: number;
  end: number;
}

/** What one step adds to a reply, and the counts so far. */
export interface Step {
  /** The JSON of the chunks that a step of the engine gave, or at the end that of a whole completion. */
  bodies: string[];
  droppedMessages: number;
}

export default function init(options?: { module_or_path: BufferSource }): Promise<{ memory: WebAssembly.Memory }>;

export function catalogue(budget?: number): Promise<CatalogueEntry[]>;
export function inspect(files: Files, budget?: number): Promise<Inspection>;

export interface GgufQuery {
  /** The name of the folder or the repository. */
  place: string;
  /** Each file's path and size. */
  files: [string, number][];
  tag?: string;
  budget?: number;
}

/** Gives the first file of the one model that is meant, if there are GGUF files. Its error has the `choices`. */
export function chooseGguf(query: GgufQuery): string | undefined;
export function checkGpu(
  options: DeviceOptions,
  browser: string,
  progress: (result: CheckResult) => void,
): Promise<GpuReport>;

export class Conversion {
  static open(files: Files, quant: Quant): Promise<Conversion>;
  readingOrder(): Span[];
  length: Files["length"];
  read: Files["read"];
}

export type EngineOptions = DeviceOptions &
  Pick<LoadOptions, "context" | "precision" | "chunk" | "precompile" | "gpuMemory">;

export class Engine {
  static load(files: Files, options: EngineOptions, progress: (done: number, total: number) => void): Promise<Engine>;
  summary(): Pick<Model, "context" | "vocabSize" | "gpuBytes" | "device">;
  logits(ids: Uint32Array): Promise<Float32Array>;
}

export class Chat {
  static load(files: Files): Promise<Chat>;
  defaults(): Sampling;
  countTokens(text: string, context: number): number;
  reply(
    engine: Engine,
    body: string,
    model: string,
    listener: (bodies: string[], droppedMessages: number) => boolean,
  ): Promise<void>;
}
