import { copyButton, element, updateChildren } from "../dom.js";
import { parseBlocks } from "./blocks.js";
import { highlight } from "./highlight.js";
import { parseInline } from "./inline.js";

/** @import { Block } from "./blocks.js" */
/** @import { Inline } from "./inline.js" */

/** Shows a text that grows. Only the blocks that have changed are made again, so a selection in the others stays. */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  /** @type {{ key: string, node: HTMLElement }[]} */
  #shown = [];

  /** @param {string} text */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#shown = parseBlocks(text).map((block, index) => {
      const key = JSON.stringify(block);
      return this.#shown[index]?.key === key ? this.#shown[index] : { key, node: blockNode(block) };
    });
    updateChildren(
      this.node,
      this.#shown.map(({ node }) => node),
    );
  }
}

/**
 * @param {Block} block
 * @returns {HTMLElement}
 */
function blockNode(block) {
  switch (block.kind) {
    case "paragraph":
      return element("p", { dir: "auto" }, textNodes(block.text));
    case "heading":
      return element(/** @type {"h1"} */ (`h${block.level}`), { dir: "auto" }, textNodes(block.text));
    case "code":
      return codeNode(block.text, block.language);
    case "quote":
      return element("blockquote", {}, block.blocks.map(blockNode));
    case "list": {
      const items = block.items.map((blocks) => element("li", {}, blocks.map(blockNode)));
      return block.start === null ? element("ul", {}, items) : element("ol", { start: block.start }, items);
    }
    case "table":
      return tableNode(block.rows, block.aligns);
    case "rule":
      return element("hr");
  }
}

/**
 * @param {string} code
 * @param {string} language
 */
function codeNode(code, language) {
  const pieces = highlight(code, language).map(({ kind, text }) => {
    return kind ? element("span", { className: kind }, text) : text;
  });
  const caption = element("figcaption", {}, element("span", {}, language), copyButton("Copy the code", code));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, pieces)));
}

/**
 * @param {string[][]} rows
 * @param {string[]} aligns
 */
function tableNode(rows, aligns) {
  const rowNodes = rows.map((cells, row) => {
    const tag = row === 0 ? "th" : "td";
    const cellNodes = cells.map((text, column) => element(tag, { className: aligns[column] ?? "" }, textNodes(text)));
    return element("tr", {}, cellNodes);
  });
  return element("table", {}, rowNodes);
}

/** @param {string} text */
const textNodes = (text) => parseInline(text).map(inlineNode);

/**
 * @param {Inline} inline
 * @returns {Node | string}
 */
function inlineNode(inline) {
  if (typeof inline === "string") return inline;
  if (inline.kind === "code") return element("code", {}, inline.text);
  if (inline.kind !== "link") return element(inline.kind, {}, inline.children.map(inlineNode));
  return element("a", { href: inline.url, title: inline.url, target: "_blank", rel: "noreferrer" }, inline.text);
}
