// The grammar engine, as `src/chat/grammar/imported.rs` calls it. Its WebAssembly is fetched when it is first needed.
//
// Everything here throws strings, which continue a sentence about the schema.

import { describe } from "./error.js";
import init, * as engine from "./grammar-module.js";

/** @type {Promise<unknown> | undefined} */
let loading;
/** How often the module has been started anew. Each time, all that it had compiled is lost. */
let restarts = 0;

export function loadCompiler() {
  return (loading ??= init().catch((error) => {
    loading = undefined;
    throw `cannot fetch the grammar engine: ${describe(error).message}`;
  }));
}

/**
 * A panic or a stack overflow leaves the module's memory in no known state, so the module is then started anew.
 * @template T
 * @param {() => T} work
 */
function guarded(work) {
  try {
    return work();
  } catch (thrown) {
    if (typeof thrown === "string") throw thrown;
    engine.__wbg_reset_state();
    restarts++;
    throw "it is too large or too deeply nested for a browser";
  }
}

/**
 * @param {string} pattern
 * @param {bigint} fuel
 */
export function explorePattern(pattern, fuel) {
  return guarded(() => engine.explorePattern(pattern, fuel));
}

export class Compiler {
  #bytes;
  #lengths;
  /** @type {{ compiler: engine.Compiler, restarts: number } | undefined} */
  #made;

  /**
   * Both are views of the engine's memory, and so are copied.
   * @param {Uint8Array} bytes
   * @param {Uint32Array} lengths
   */
  constructor(bytes, lengths) {
    this.#bytes = bytes.slice();
    this.#lengths = lengths.slice();
  }

  /** @param {string} lark */
  compile(lark) {
    return guarded(() => {
      if (this.#made?.restarts !== restarts) {
        this.#made = { compiler: new engine.Compiler(this.#bytes, this.#lengths), restarts };
      }
      return new Parser(this.#made.compiler.compile(lark));
    });
  }
}

class Parser {
  #parser;
  #restarts = restarts;

  /** @param {engine.Parser | undefined} parser */
  constructor(parser) {
    this.#parser = parser;
  }

  get #alive() {
    return this.#restarts === restarts ? this.#parser : undefined;
  }

  mask() {
    return this.#use((parser) => parser.mask());
  }

  /** @param {number} token */
  accept(token) {
    this.#use((parser) => parser.accept(token));
  }

  fork() {
    return new Parser(this.#alive?.fork());
  }

  release() {
    this.#alive?.free();
  }

  /**
   * @template T
   * @param {(parser: engine.Parser) => T} work
   */
  #use(work) {
    const parser = this.#alive;
    if (!parser) throw "another request's schema has stopped the grammar engine; ask again";
    return guarded(() => work(parser));
  }
}
