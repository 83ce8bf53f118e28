/**
 * Where a model's files are: a hub id such as `"Qwen/Qwen3-0.6B"`, with any `@revision` and a GGUF model's `:Q4_K_M`;
 * a short name from the catalogue, such as `"qwen3-0.6b"`;
 * the URL of a folder or a GGUF file (a relative one starts with `/` or `.`); the files of a local folder, as
 * `<input webkitdirectory>` gives them; a local GGUF file with all its parts; or a copy in browser storage.
 */
export type ModelSource = string | URL | File | FileList | File[] | Pick<Copy, "id">;

/** `none` keeps weights as stored; the others take about 8.5 and 5 bits a weight. */
export type Quant = "none" | "q8" | "q4";

/** What makes kernels faster: dot products of packed int8, arithmetic in f16, and subgroup operations. */
export type Feature = "int8" | "f16" | "subgroups";

/** The multiply-adds that a GPU does in a second. A kind that it lacks has 0. */
export interface Rates {
  f32: number;
  f16: number;
  int8: number;
  matrices: number;
  /** Whether something else was using the GPU while it was timed. */
  is_noisy?: boolean;
}

export interface HubOptions {
  /** The address of a mirror of the hub. Default: `https://huggingface.co`. */
  hub?: string;
  /** An access token, for private and gated models. It is sent to `hub` alone, and is not stored. */
  token?: string;
  signal?: AbortSignal;
}

export interface FitOptions {
  /** The GPU memory that the model may take, in bytes. A browser does not tell how much there is. */
  gpuMemory?: number;
  /** How many replies run at once, up to 256; others wait. The cache grows as they need it. Default: 4. */
  maxSequences?: number;
  signal?: AbortSignal;
}

export interface InspectOptions extends HubOptions, FitOptions {}

export interface DeviceOptions {
  /** Whether to use only WebGPU's default limits and no optional feature. Default: no. */
  portable?: boolean;
  /** Act as a GPU that lacks these. Default: none. */
  without?: Feature[];
  /** The `device.rates` of an earlier model on this GPU. Default: the GPU is timed, to learn which features are fast. */
  rates?: Rates | null;
}

export interface LoadOptions extends InspectOptions, DeviceOptions {
  /** Default: `none`. A copy has its own. */
  quant?: Quant;
  /** The longest conversation in tokens, reply included. Default: the model's, within 1 GiB of cache. */
  context?: number;
  /** Whether to use and keep a copy in browser storage. Default: yes. */
  keep?: boolean;
  /** `exact` keeps the cache and the matmuls in f32, where `fast` may use f16 and int8. Default: `fast`. */
  precision?: "fast" | "exact";
  /** The format of the KV cache. `q8` takes 56% of the memory of `f16`. Default: `f16`, or `f32` if exact. */
  kv?: "f32" | "f16" | "q8";
  /** The most tokens of a prompt that run in one step. Default, and at most: 512. */
  chunk?: number;
  /**
   * Whether shaders compile while the weights load. If not, a request waits for those that it needs, and fails if the
   * browser rejects one. Default: yes, except on a software adapter.
   */
  precompile?: boolean;
  /** Whether to load the tokenizer and the chat template, without which only `logits` works. Default: yes. */
  text?: boolean;
  onProgress?: (progress: Progress) => void;
  /** Is told why no copy is kept. Loading goes on. Default: `console.warn`. */
  onWarning?: (warning: WarpweftError) => void;
}

export interface Progress {
  /** Of the weights on the GPU, or for `downloadModel` in storage. Both are 0 until the config and the tokenizer have been read. */
  loadedBytes: number;
  totalBytes: number;
  /** What has come over the network. */
  downloadedBytes: number;
  /** Null until there is an estimate. */
  secondsLeft: number | null;
  /** While the download waits for the server's rate limit, when it goes on, as `Date.now()` counts. Else null. */
  rateLimitedUntil: number | null;
  /** Whether nothing has arrived for some seconds. The download tries again for a while, and then fails. */
  isConnectionLost: boolean;
}

/** Puts a model on the GPU, in a worker of its own. What an aborted load has stored serves the next one. */
export function loadModel(source: ModelSource, options?: LoadOptions): Promise<Model>;

/**
 * Puts a chat model in browser storage, without a GPU, and gives the id of its copy. `loadModel` then needs no network for
 * the same source and `quant`. What an aborted download has stored serves the next download or load.
 */
export function downloadModel(source: ModelSource, options?: DownloadOptions): Promise<string>;

export type DownloadOptions = HubOptions & Pick<LoadOptions, "quant" | "onProgress">;

export interface Model {
  readonly name: string;
  readonly context: number;
  readonly vocabSize: number;
  /** GPU memory in use after loading, and the most that WebAssembly had taken by then. */
  readonly gpuBytes: number;
  readonly wasmBytes: number;
  /** `features` are the optional ones that kernels use. A software adapter is not timed, and has no `rates`. */
  readonly device: { software: boolean; features: string[]; rates: Rates | null };
  /** What the checkpoint recommends, and a request gets unless it says otherwise. Empty without `text`. */
  readonly sampling: Sampling;
  /** The id of its complete copy in browser storage, if it has one. */
  readonly copyId: string | null;
  readonly chat: { completions: Completions };
  /** Counts a text, or a request's whole prompt. One that is many times too long for the context is refused at once. */
  countTokens(input: string | ChatRequest): Promise<number>;
  /** `[ids.length, vocabSize]` */
  logits(ids: number[]): Promise<Float32Array>;
  /** Frees the GPU and the worker. Calls that are under way, and later ones, fail with the code `unloaded`. */
  unload(): void;
}

/** Requests run side by side, in one batch. Aborting the signal or leaving the loop over a stream ends a reply. */
export interface Completions {
  create(request: ChatRequest & { stream: true }, options?: RequestOptions): Promise<AsyncIterable<ChatChunk>>;
  create(request: ChatRequest & { stream?: false }, options?: RequestOptions): Promise<ChatCompletion>;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

export interface Sampling {
  temperature?: number;
  top_p?: number;
  top_k?: number;
  min_p?: number;
  repetition_penalty?: number;
}

export interface ChatRequest extends Sampling {
  /** Ignored. */
  model?: string;
  messages: ChatMessage[];
  max_tokens?: number;
  max_completion_tokens?: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  logit_bias?: Record<string, number>;
  /** Default: a random one. */
  seed?: number;
  stop?: string | string[];
  /** How many replies to give, up to 128. Default: 1. */
  n?: number;
  logprobs?: boolean;
  /** How many of the likeliest tokens to report at each position, up to 20. It needs `logprobs`. */
  top_logprobs?: number;
  /** A schema, a forced call or a strict tool fetches the grammar engine, once. */
  response_format?: ResponseFormat;
  tools?: Tool[];
  tool_choice?: "auto" | "none" | "required" | { type: "function"; function: { name: string } };
  parallel_tool_calls?: boolean;
  /** Variables for the template, such as `enable_thinking`. */
  chat_template_kwargs?: Record<string, unknown>;
  /** With `auto` the oldest turns give way to the reply, and `dropped_messages` counts them. Default: `disabled`. */
  truncation?: "auto" | "disabled";
  /** `include_usage` adds a last chunk that has no choices; `continuous_usage_stats` puts the usage in every chunk. */
  stream_options?: { include_usage?: boolean; continuous_usage_stats?: boolean };
}

export type ResponseFormat =
  | { type: "text" }
  /** Any object, or what follows `schema`, which may also be a schema's JSON text. */
  | { type: "json_object"; schema?: object | string }
  | { type: "json_schema"; json_schema: { name?: string; description?: string; schema: object; strict?: boolean } };

export interface Tool {
  type: "function";
  /** With `strict`, every call follows `parameters`, also one that is not forced. */
  function: { name: string; description?: string; parameters?: object; strict?: boolean };
}

export interface TokenLogprob {
  token: string;
  /** A natural logarithm, from the model's own logits. */
  logprob: number;
  bytes: number[];
}

export interface Logprobs {
  content: (TokenLogprob & { top_logprobs: TokenLogprob[] })[];
}

export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string | { type: "text"; text: string }[] | null;
  reasoning_content?: string;
  tool_calls?: ToolCall[];
  tool_call_id?: string;
}

export interface ToolCall {
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

export interface AssistantMessage extends ChatMessage {
  role: "assistant";
  content: string | null;
}

export interface Delta {
  role?: "assistant";
  content?: string;
  reasoning_content?: string;
  tool_calls?: { index: number; id?: string; type?: "function"; function: { name?: string; arguments: string } }[];
}

export type FinishReason = "stop" | "length" | "tool_calls";

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  /** How much of the prompt was not read again. It is known once the reply is done. */
  prompt_tokens_details?: { cached_tokens: number };
}

export interface Envelope {
  id: string;
  created: number;
  model: string;
  /** How many of the oldest messages the model did not see. It always sees the system's. */
  dropped_messages: number;
}

export interface ChatChunk extends Envelope {
  object: "chat.completion.chunk";
  choices: { index: number; delta: Delta; logprobs: Logprobs | null; finish_reason: FinishReason | null }[];
  usage: Usage | null;
}

export interface Choice {
  index: number;
  message: AssistantMessage;
  logprobs: Logprobs | null;
  finish_reason: FinishReason;
}

export interface ChatCompletion extends Envelope {
  object: "chat.completion";
  choices: [Choice, ...Choice[]];
  usage: Usage;
}

/** Puts an embedding model or a reranker on the GPU, in a worker of its own. Its copy is kept as it was released. */
export function loadEmbedder(source: ModelSource, options?: EmbedderOptions): Promise<Embedder>;

export type EmbedderOptions = Omit<LoadOptions, "text" | "chunk" | "maxSequences">;

export interface Embedder extends Pick<Model, "name" | "gpuBytes" | "copyId" | "unload"> {
  readonly task: "embed" | "rerank";
  /** The longest input in tokens. A query and a document share it. */
  readonly context: number;
  readonly dimensions: number;
  /** The texts of one request run as one batch. */
  readonly embeddings: { create(request: EmbeddingsRequest, options?: RequestOptions): Promise<Embeddings> };
  rerank(request: RerankRequest, options?: RequestOptions): Promise<Reranking>;
}

export interface EmbeddingsRequest {
  /** Ignored. */
  model?: string;
  /** Up to 2,048 texts. */
  input: string | string[] | number[] | number[][];
  /** Keeps so many first values of each vector, which suits a Matryoshka model. */
  dimensions?: number;
  /** Names the model's prompt that goes before each text, such as `query`. */
  prompt_name?: string;
  /** Whether a text that is too long is cut at its end. Default: it is refused. */
  truncate?: boolean;
}

export interface Embeddings {
  object: "list";
  model: string;
  data: { object: "embedding"; index: number; embedding: number[] }[];
  usage: Pick<Usage, "prompt_tokens" | "total_tokens">;
}

export interface RerankRequest extends Pick<EmbeddingsRequest, "model" | "truncate"> {
  query: string;
  documents: (string | { text: string })[];
  top_n?: number;
  return_documents?: boolean;
}

export interface Reranking extends Omit<Embeddings, "data"> {
  /** The best comes first. */
  results: { index: number; relevance_score: number; document?: { text: string } }[];
}

/** Reads a model's config and the headers of its weights, and says what would fit. It needs no GPU. */
export function inspectModel(source: ModelSource, options?: InspectOptions): Promise<Inspection>;

export interface Inspection {
  family: string;
  parameters: number;
  maxContext: number;
  /** A model takes its format's `weightBytes`, `scratchBytes`, and this much for each token of context. */
  cacheBytesPerToken: number;
  scratchBytes: number;
  /**
   * The largest first. A format loads within `gpuMemory` with any context up to `longestContext`, which is 0 if it does
   * not fit. Its own `scratchBytes` are those with the proposed context.
   */
  formats: { quant: Quant; weightBytes: number; scratchBytes: number; longestContext: number }[];
  /** Null if nothing fits `gpuMemory`. */
  proposal: { quant: Quant; context: number } | null;
}

/** Some models that the engine can run, the smallest first. It asks no server. */
export function catalogue(options?: FitOptions): Promise<CatalogueEntry[]>;

export interface CatalogueEntry {
  /** On the hub. */
  id: string;
  name: string;
  about: string;
  downloadBytes: number;
  /** Whether its released weights have been run. */
  tried: boolean;
  inspection: Inspection;
}

/** Searches the hub for chat models that the engine can run, going by their tags. The most downloaded come first. */
export function searchModels(words: string, options?: HubOptions): Promise<FoundModel[]>;

export interface FoundModel {
  id: string;
  downloads: number;
  likes: number;
  parameters: number | null;
  /** Whether it needs a `token`. */
  isGated: boolean;
  isGguf: boolean;
}

/** A model in browser storage, in the format that it was loaded in. */
export interface Copy {
  id: string;
  name: string;
  quant: Quant;
  bytes: number;
  /** Loading an incomplete copy goes on from where it stopped. */
  isComplete: boolean;
  /** Why it cannot be used, if it is damaged or from a newer release. It can only be deleted. */
  problem: string | null;
}

export function listCopies(): Promise<Copy[]>;
export function deleteCopy(id: string): Promise<void>;

/**
 * Runs a small built-in case of every weight format and model family on the GPU, and compares the results with known
 * ones. It downloads no model. A case that fails is in the report, and is not thrown.
 */
export function checkGpu(options?: CheckOptions): Promise<GpuReport>;

export interface CheckOptions extends DeviceOptions {
  /** Gets each case as it ends. */
  onResult?: (result: CheckResult) => void;
  signal?: AbortSignal;
}

export interface GpuReport {
  /** The GPU's name, as far as the browser tells it. */
  adapter: string;
  passed: boolean;
  checks: CheckResult[];
  /** The whole report, with the browser, the features and the GPU's speed, to paste into a bug report. */
  text: string;
}

export interface CheckResult {
  /** A weight format, a model family or `sampling`. */
  name: string;
  passed: boolean;
  seconds: number;
  problem: string | null;
  /** Its line of the report. */
  text: string;
}

export type ErrorCode =
  /** The browser offers no WebGPU adapter. */
  | "no-webgpu"
  /** A server cannot be reached, or refused. */
  | "download"
  /** The files are missing, damaged or of a kind that is not supported. */
  | "model"
  /** The GPU has no room. Unload the model. */
  | "out-of-memory"
  /** The GPU was lost or the worker crashed. Unload the model. */
  | "device"
  /** Browser storage is full, forbidden or damaged. */
  | "storage"
  /** The prompt does not fit the context. */
  | "too-long"
  /** An option or a request is wrong. */
  | "request"
  | "unloaded";

/** What every failure gives, except that an aborted call gives its signal's `reason`. */
export class WarpweftError extends Error {
  constructor(code: ErrorCode, message: string, choices?: ModelChoice[]);
  readonly code: ErrorCode;
  /** If the source has several GGUF models and names none of them, these are they, with the smallest first. */
  readonly choices?: ModelChoice[];
}

export interface ModelChoice {
  /** For a repository on the hub, this is the source that loads it, such as `"owner/name:Q4_K_M"`. */
  name: string;
  bytes: number;
  /** Whether, going by its name, it has only types that can be loaded. */
  isSupported: boolean;
  /** At most one is proposed: the finest that suits `gpuMemory`. */
  isProposed: boolean;
}
