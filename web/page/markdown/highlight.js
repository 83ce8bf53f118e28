// Colours code by what most languages share. It only cuts the text up, so a wrong guess costs no more than a colour.

const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default do elif else enum except export false False
  finally fn for from func function if impl import in interface is lambda let match mut new None not null or pass private
  pub public raise return self static struct switch this throw true True try type use var void while with yield`.split(
    /\s+/,
  ),
);
const HASH_COMMENTS = /^(py|python|sh|bash|zsh|shell|ruby|rb|r|perl|yaml|yml|toml|dockerfile|make|makefile)$/i;
const PROSE = /^(|text|txt|plaintext|markdown|md)$/i;

const STRING = /"(?:[^"\\\n]|\\.){0,1000}"|'(?:[^'\\\n]|\\.){0,1000}'/.source;

/**
 * @param {string} code
 * @param {string} language
 * @returns {{ kind?: string, text: string }[]} pieces that add up to `code`
 */
export function highlight(code, language) {
  if (PROSE.test(language)) return [{ text: code }];
  const comment = (HASH_COMMENTS.test(language) ? /(?<!\S)#.*/ : /(?<!:)\/\/.*|\/\*[^]*?(?:\*\/|$)/).source;
  const pattern = new RegExp(`(?<comment>${comment})|(?<string>${STRING})|(?<number>\\d[\\w.]*)|\\w+`, "g");
  const pieces = [];
  let reached = 0;
  for (const { 0: text, index, groups = {} } of code.matchAll(pattern)) {
    const wordKind = KEYWORDS.has(text) ? "keyword" : code[index + text.length] === "(" ? "call" : undefined;
    const kind = Object.keys(groups).find((name) => groups[name]) ?? wordKind;
    if (!kind) continue;
    pieces.push({ text: code.slice(reached, index) }, { kind, text });
    reached = index + text.length;
  }
  return [...pieces, { text: code.slice(reached) }];
}
