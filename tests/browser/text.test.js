// The page's parts that read and write text. They need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";
import { readAttachment } from "../../web/page/attachments.js";
import { isConversation, markdownOf, newConversation, newReply } from "../../web/page/conversation.js";
import { parseBlocks } from "../../web/page/markdown/blocks.js";
import { highlight } from "../../web/page/markdown/highlight.js";
import { parseInline } from "../../web/page/markdown/inline.js";
import { randomNumbers } from "./support/random.js";

const paragraph = (/** @type {string} */ text) => ({ kind: "paragraph", text });

test("blocks nest, and code that is still being written is code", () => {
  const text =
    "## Title\r\n1. one\n   - inner\n\n2. two\n   ```js\n   let a;\n   ```\n7. seven\n> said\n---\n```\nopen";
  const inner = { kind: "list", start: null, items: [[paragraph("inner")]] };
  const code = { kind: "code", language: "js", text: "let a;" };
  assert.deepEqual(parseBlocks(text), [
    { kind: "heading", level: 2, text: "Title" },
    {
      kind: "list",
      start: 1,
      items: [
        [paragraph("one"), inner],
        [paragraph("two"), code],
      ],
    },
    { kind: "list", start: 7, items: [[paragraph("seven")]] },
    { kind: "quote", blocks: [paragraph("said")] },
    { kind: "rule" },
    { kind: "code", language: "", text: "open" },
  ]);
  assert.deepEqual(parseBlocks("| a | b |\n|:-:|--:|\n| 1 | x \\| y |"), [
    {
      kind: "table",
      aligns: ["center", "end"],
      rows: [
        ["a", "b"],
        ["1", "x | y"],
      ],
    },
  ]);
});

test("marks pair up, and what only looks like one stays", () => {
  const em = { kind: "em", children: ["b"] };
  assert.deepEqual(parseInline("**a *b***"), [{ kind: "strong", children: ["a ", em] }]);
  assert.deepEqual(parseInline("这是**b**。`*x*`"), [
    "这是",
    { ...em, kind: "strong" },
    "。",
    { kind: "code", text: "*x*" },
  ]);
  assert.deepEqual(parseInline("[a](https://b.example/c_(d))"), [
    { kind: "link", text: "a", url: "https://b.example/c_(d)" },
  ]);
  for (const text of ["2*3*4 and x**2 * y**2", "a_b_c", "~5 or ~6", "**open", "\\(x\\) <b>", "[a](javascript:b)"]) {
    assert.equal(parseInline(text).join(""), text);
  }
});

test("no text loses a word, or gives a link that runs a script", () => {
  const marks = '* ** *** _ ~~ ` ``` \\ # > - | |-| [ ] ( ) ]( ![ https:// javascript: < " // /*'.split(" ");
  const pieces = [...marks, " ", "  ", "\t", "\n", "\n", "\n\n", "\r\n", "\u2028", "1. ", "字", "字", "字"];
  const random = randomNumbers(1);
  const words = (/** @type {unknown} */ parsed) => JSON.stringify(parsed).split("字").length;
  for (let round = 0; round < 3000; round++) {
    const text = Array.from({ length: random(40) }, () => pieces[random(pieces.length)]).join("");
    // What follows a fence's language is not shown.
    if (!/(```|~~~).*字/s.test(text)) assert.equal(words(parseBlocks(text)), words(text), text);
    const inline = JSON.stringify(parseInline(text), (key, value) => {
      if (value?.kind === "link") assert.match(value.url, /^https:\/\//);
      return value?.kind === "link" && value.text === value.url ? value.url : value;
    });
    assert.equal(words(inline), words(text), text);
    assert.equal(
      highlight(text, "c")
        .map((piece) => piece.text)
        .join(""),
      text,
    );
  }
});

test("a model that repeats a mark for ever does not overflow the stack", () => {
  for (const mark of ["> ", "- ", "*a ", "[", "`", "_a *b* ", "|"]) {
    const text = mark.repeat(30_000);
    assert.equal(parseBlocks(text).length, 1);
    assert.ok(JSON.stringify(parseInline(text)).length >= 30_000);
  }
});

test("a text file reads the same however it was saved, or is refused with the reason", async () => {
  const model = { context: 10, countTokens: async (/** @type {string} */ text) => text.length };
  const read = (/** @type {BlobPart} */ content) => readAttachment(new File([content], "a.txt"), model);
  for (const text of ["é\nb", "\ufeffé\r\nb"])
    assert.deepEqual(await read(text), { name: "a.txt", text: "é\nb", tokens: 3 });
  await assert.rejects(read(Buffer.from("\ufeffab", "utf16le")), /not plain text in UTF-8/);
  await assert.rejects(read(Buffer.from("ab", "utf16le")), /not plain text in UTF-8/);
  await assert.rejects(read(Buffer.from("é", "latin1")), /not plain text in UTF-8/);
  await assert.rejects(read(" \n"), /is empty/);
  await assert.rejects(read("a".repeat(10)), /has 10 tokens and the context holds 10/);
  await assert.rejects(read("a".repeat(5e6)), /the limit is 4.0 MB/);
});

test("an export holds everything, and a record that lacks anything is not a conversation", () => {
  const conversation = newConversation("Be brief.", [
    { role: "user", content: "Why?", files: [{ name: "a.md", text: "```\n", tokens: 1 }] },
    { ...newReply("m"), reasoning: "one\ntwo", content: "So." },
  ]);
  const sections = ["# Why?", "## System prompt", "Be brief.", "## You", "a.md:\n````\n```\n````", "Why?", "## m"];
  assert.equal(markdownOf(conversation), [...sections, "> one\n> two", "So.\n"].join("\n\n"));
  assert.ok(isConversation(conversation));
  for (const key of ["id", "system", "messages", "role", "content", "files", "text", "reasoning", "tokens"]) {
    assert.ok(!isConversation(JSON.parse(JSON.stringify(conversation, (name, it) => (name === key ? null : it)))), key);
  }
});
