// What stands within a paragraph. HTML is no part of it: a tag is text like any other.

/**
 * @typedef {string
 *   | { kind: "code", text: string }
 *   | { kind: "link", text: string, url: string }
 *   | { kind: "em" | "strong" | "del", children: Inline[] }} Inline
 */

/** Bounds the nesting, and with the bounds in `TOKEN` keeps the time linear. */
const MOST_OPEN_MARKS = 16;

const TOKEN = new RegExp(
  [
    // Not brackets, since `\(` and `\[` start formulas.
    /\\(?<escaped>[\\`*_~#|<>!+.-])/,
    /(?<ticks>`+)/,
    // An image becomes a link too: showing it would tell its server about the conversation.
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>()`*]{0,2000}[^\s<>()`*.,;:!?'"])/,
    /(?<run>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/**
 * @param {string} text
 * @returns {Inline[]}
 */
export function parseInline(text) {
  const [spans, pattern] = [new Spans(), new RegExp(TOKEN)];
  /** Runs of backticks that do not come again. */
  const unclosed = new Set();
  let reached = 0;
  for (let match; (match = pattern.exec(text)); reached = pattern.lastIndex) {
    spans.nodes.push(text.slice(reached, match.index));
    const { escaped, ticks, label, target, address, run } = match.groups ?? {};
    if (run) {
      spans.addMarks(run, text[match.index - 1] ?? " ", text[pattern.lastIndex] ?? " ");
    } else if (ticks) {
      const end = unclosed.has(ticks) ? -1 : text.indexOf(ticks, pattern.lastIndex);
      spans.nodes.push(end < 0 ? ticks : { kind: "code", text: text.slice(pattern.lastIndex, end) });
      if (end < 0) unclosed.add(ticks);
      else pattern.lastIndex = end + ticks.length;
    } else {
      spans.nodes.push(escaped ?? { kind: "link", text: label ?? address, url: target ?? address });
    }
  }
  return [...spans.nodes, text.slice(reached)].filter(Boolean);
}

/** Pairs up marks of emphasis. One that is never closed stays as text. */
class Spans {
  /** @type {Inline[]} */
  nodes = [];
  /** @type {{ mark: string, index: number }[]} each with its place in `nodes` */
  #open = [];

  /**
   * @param {string} run of one of `*`, `_` and `~`
   * @param {string} before the character before it
   * @param {string} after
   */
  addMarks(run, before, after) {
    const isWord = (/** @type {string} */ character) => /[\p{L}\p{N}]/u.test(character);
    // As in snake_case, 2*3 and x**2. Chinese and Japanese do put bold text within a run of letters.
    const isWithinWord = run[0] === "_" ? isWord(before) && isWord(after) : /^\w\w$/.test(before + after);
    let rest = run;
    if (!isWithinWord && /\S/.test(before)) rest = this.#close(rest);
    const marks = { "***": ["*", "**"], "~": [], "~~~": [] }[rest] ?? (rest.length <= 2 ? [rest] : []);
    const opens = rest && marks.length > 0 && !isWithinWord && /\S/.test(after) && this.#open.length < MOST_OPEN_MARKS;
    if (!opens) return void this.nodes.push(rest);
    for (const mark of marks) this.#open.push({ mark, index: this.nodes.push(mark) - 1 });
  }

  /**
   * @param {string} run
   * @returns {string} what is left of it
   */
  #close(run) {
    for (let depth; (depth = this.#open.findLastIndex(({ mark }) => closes(run, mark))) >= 0;) {
      const [{ mark, index }] = this.#open.splice(depth);
      const children = this.nodes.splice(index).slice(1).filter(Boolean);
      this.nodes.push({ kind: mark === "~~" ? "del" : mark.length === 2 ? "strong" : "em", children });
      run = run.slice(mark.length);
    }
    return run;
  }
}

/** @type {(run: string, mark: string) => boolean} */
const closes = (run, mark) => run === mark || (run === "***" && mark[0] === "*");
