// What wasm/src/bin/grammar.rs exports. `scripts/web` builds grammar-module.js and its wasm file.

export default function init(): Promise<unknown>;
/** Replaces the module's instance with a new one. */
export function __wbg_reset_state(): void;

export class Compiler {
  constructor(bytes: Uint8Array, lengths: Uint32Array);
  compile(lark: string): Parser;
}

export class Parser {
  mask(): Uint32Array;
  accept(token: number): void;
  fork(): Parser;
  free(): void;
}

export function explorePattern(pattern: string, fuel: bigint): BigUint64Array;
