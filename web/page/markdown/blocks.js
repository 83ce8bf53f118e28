// Markdown's blocks, as far as models write them. It takes any text, also one that stops in the middle of a block.

/**
 * @typedef {{ kind: "paragraph", text: string }
 *   | { kind: "heading", level: number, text: string }
 *   | { kind: "code", language: string, text: string }
 *   | { kind: "quote", blocks: Block[] }
 *   | { kind: "list", start: number | null, items: Block[][] }
 *   | { kind: "table", aligns: string[], rows: string[][] }
 *   | { kind: "rule" }} Block
 */

/**
 * Reads the block that starts at `lines[at]`, if that is of its kind, and says where the next one starts.
 * @typedef {(lines: string[], at: number, depth: number) => [Block, number] | undefined} Reader
 */

/** Deeper quotes and lists are shown as they are written. */
const DEEPEST = 12;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *([^\s`]*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: +|$)/;

/**
 * @param {string} text
 * @returns {Block[]}
 */
export const parseBlocks = (text) => blocksOf(text.split(/\r?\n/), 0);

/**
 * @param {string[]} lines
 * @param {number} depth
 */
function blocksOf(lines, depth) {
  /** @type {Block[]} */
  const blocks = [];
  /** @type {{ kind: "paragraph", text: string } | undefined} */
  let paragraph;
  for (let at = 0; at < lines.length;) {
    const found = readBlock(lines, at, depth);
    if (found) {
      blocks.push(found[0]);
      [paragraph, at] = [undefined, found[1]];
      continue;
    }
    const line = lines[at++];
    if (isBlank(line)) paragraph = undefined;
    else if (paragraph) paragraph.text += `\n${line}`;
    else blocks.push((paragraph = { kind: "paragraph", text: line }));
  }
  return blocks;
}

/** @type {Reader} */
function readBlock(lines, at, depth) {
  for (const read of [code, heading, rule, ...(depth < DEEPEST ? [quote, list] : []), table]) {
    const found = read(lines, at, depth);
    if (found) return found;
  }
}

/** @type {Reader} */
function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (/** @type {string} */ line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOfRun(lines, at + 1, (line) => !closes(line));
  const text = lines.slice(at + 1, end).map((line) => unindented(line, indent.length));
  return [{ kind: "code", language, text: text.join("\n") }, end + 1];
}

/** @type {Reader} */
function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return [{ kind: "heading", level: marks.length, text: text.trim() }, at + 1];
}

/** @type {Reader} */
function rule(lines, at) {
  if (RULE.test(lines[at])) return [{ kind: "rule" }, at + 1];
}

/** @type {Reader} */
function quote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return [{ kind: "quote", blocks: blocksOf(inner, depth + 1) }, end];
}

/** @type {Reader} */
function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const start = first[2] ? Number(first[2]) : null;
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !RULE.test(lines[at]);) {
    const [marker, indent, ordinal] = item;
    // The page numbers items itself, so a number out of turn starts a list of its own.
    if ((ordinal ? Number(ordinal) : null) !== (start === null ? null : start + items.length)) break;
    // Models indent by two, three or four, whatever the marker's width.
    const end = endOfRun(lines, at + 1, (line) => isBlank(line) || indentOf(line) >= indent.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => unindented(line, marker.length));
    items.push(blocksOf([lines[at].slice(marker.length), ...rest], depth + 1));
    at = end;
  }
  return [{ kind: "list", start, items }, at];
}

/** @type {Reader} */
function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const [head, rulers] = [cells(lines[at]), cells(lines[at + 1])];
  if (head.length !== rulers.length || !rulers.every((ruler) => /^:?-+:?$/.test(ruler))) return;
  const aligns = rulers.map((ruler) => (!ruler.endsWith(":") ? "start" : ruler.startsWith(":") ? "center" : "end"));
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  return [{ kind: "table", aligns, rows: [head, ...lines.slice(at + 2, end).map(cells)] }, end];
}

/** @param {string} line */
function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/**
 * @param {string[]} lines
 * @param {number} at
 * @param {(line: string) => boolean} belongs
 */
function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at])) at++;
  return at;
}

/** @param {string} line */
const isBlank = (line) => line.trim() === "";

/** @param {string} line */
const indentOf = (line) => (line.startsWith("\t") ? 4 : line.search(/[^ ]|$/));

/**
 * @param {string} line
 * @param {number} most
 */
const unindented = (line, most) => line.slice(Math.min(most, line.startsWith("\t") ? 1 : indentOf(line)));
