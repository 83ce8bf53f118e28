// What src/web/ exports. `scripts/web` builds bindings.js and its wasm file.

import type {
  CatalogueEntry,
  ChatMessage,
  CheckResult,
  DeviceOptions,
  Embedder as LoadedEmbedder,
  FoundModel,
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
  isLast: boolean;
}

export default function init(options?: { module_or_path: BufferSource }): Promise<{ memory: WebAssembly.Memory }>;

export function catalogue(budget?: number, maxSequences?: number): Promise<CatalogueEntry[]>;
/** The hub id of the catalogue's model that has this short name. */
export function catalogueId(name: string): string | undefined;
export function inspect(files: Files, budget?: number, maxSequences?: number): Promise<Inspection>;
export function readThrough(files: Files, progress: (done: number, total: number) => void): Promise<void>;

/** The path and the query of the hub's search. */
export function searchPath(words: string): string;
export function readSearchAnswer(answer: Uint8Array): FoundModel[];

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
  static open(files: Files, quant: Quant, isEmbedder: boolean): Promise<Conversion>;
  readingOrder(): Span[];
  length: Files["length"];
  read: Files["read"];
}

export type EngineOptions = DeviceOptions &
  Pick<LoadOptions, "context" | "precision" | "chunk" | "precompile" | "gpuMemory" | "maxSequences">;

export class Engine {
  static load(files: Files, options: EngineOptions, progress: (done: number, total: number) => void): Promise<Engine>;
  summary(): Pick<Model, "context" | "vocabSize" | "gpuBytes" | "device">;
  start(call: number, completion: Completion): Step;
  cancel(call: number): void;
  step(listener: (call: number, step?: Step, error?: unknown) => void): Promise<void>;
  logits(ids: Uint32Array): Promise<Float32Array>;
}

export class Chat {
  static load(files: Files): Promise<Chat>;
  defaults(): Sampling;
  countTokens(text: string, context: number): number;
  countPromptTokens(body: string, context: number): number;
  prepare(body: string, model: string, context: number): Promise<Completion>;
}

/** A chat request that is ready for the engine. */
export class Completion {
  private constructor();
}

export class Embedder {
  static load(
    files: Files,
    quant: Quant,
    options: EngineOptions,
    progress: (done: number, total: number) => void,
  ): Promise<Embedder>;
  summary(): Pick<LoadedEmbedder, "task" | "context" | "dimensions" | "gpuBytes">;
  /** Each takes the JSON of a request, and gives that of the response. */
  embed(body: string): Promise<string>;
  rerank(body: string): Promise<string>;
}

// The rest is for the chat page. `src/runtime/conversation` and `src/runtime/markdown` document it.

export function decodeTextFile(bytes: Uint8Array, name: string): string;
export function isPdf(bytes: Uint8Array): boolean;
export function parseMarkdown(text: string): Block[];

export type Direction = "ltr" | "rtl";

export type Block =
  | { type: "paragraph"; direction: Direction; spans: TextSpan[] }
  | { type: "heading"; level: number; direction: Direction; spans: TextSpan[] }
  | { type: "code"; language: string; code: string }
  | { type: "math"; source: string }
  | { type: "quote"; direction: Direction; blocks: Block[] }
  | { type: "list"; direction: Direction; start: number | null; items: { checked: boolean | null; blocks: Block[] }[] }
  | { type: "table"; direction: Direction; alignments: (string | null)[]; rows: TextSpan[][][] }
  | { type: "rule" };

export interface TextSpan {
  text: string;
  bold?: true;
  italic?: true;
  struck?: true;
  code?: true;
  math?: true;
  link?: string;
}

export interface Style {
  system_prompt: string;
  reasons: boolean;
}

export interface Attachment {
  name: string;
  text: string;
  tokens?: number;
}

export interface Question {
  text: string;
  files: Attachment[];
}

export interface Answer {
  model: string;
  reasoning: string;
  text: string;
  ending: "unfinished" | "complete" | "stopped" | "cut_short" | "refused" | { failed: string };
  dropped_turns: number;
  prompt_tokens: number;
  cached_tokens: number | null;
  tokens: number;
  tokens_per_second: number | null;
  context: number;
}

export interface ShownTurn {
  id: string;
  question: Question;
  answer: Answer;
  /** Why the answer is not whole. */
  remark: string | null;
  isRefusal: boolean;
  /** The ids of the turns that stand in its place, itself included. */
  versions: string[];
}

export interface Summary {
  id: string;
  title: string;
  updated: number;
  isBlank: boolean;
}

export class Conversation {
  constructor(style: Partial<Style>);
  static fromJson(text: string): Conversation;
  toJson(): string;
  toMarkdown(): string;
  summary(): Summary;
  style(): Style;
  draft(): Question;
  branch(): ShownTurn[];
  messages(question: Question, insteadOf?: string): ChatMessage[];
  ask(question: Question, insteadOf?: string): string;
  setAnswer(turn: string, answer: Answer): boolean;
  setStyle(style: Style): void;
  setDraft(draft: Question): void;
  rename(title: string): void;
  showVersion(turn: string): void;
  clear(): void;
  merge(other: Conversation): void;
  restore(other: Conversation): void;
  free(): void;
}
