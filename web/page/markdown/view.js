// Draws the blocks of Rust's Markdown parser.

import { parseMarkdown } from "../../package/src/bindings.js";
import { copyButton, element, patch, updateChildren } from "../dom.js";
import { formulaNode } from "./formulas.js";
import { highlight } from "./highlight.js";

/** @import { Block, TextSpan } from "../../package/src/bindings.js" */

/** Shows a text that grows. Only the blocks that have changed are touched. */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  /** @type {{ key: string, node: Element }[]} */
  #shown = [];

  /** @param {string} text */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#shown = parseMarkdown(text).map((block, index) => {
      const [key, shown] = [JSON.stringify(block), this.#shown[index]];
      if (shown?.key === key) return shown;
      const node = blockNode(block);
      return { key, node: shown ? /** @type {Element} */ (patch(shown.node, node)) : node };
    });
    const nodes = this.#shown.map(({ node }) => node);
    updateChildren(this.node, nodes);
  }
}

/**
 * @param {Block} block
 * @returns {HTMLElement}
 */
function blockNode(block) {
  switch (block.type) {
    case "paragraph":
      return element("p", { dir: block.direction }, block.spans.map(spanNode));
    case "heading":
      return element(/** @type {"h1"} */ (`h${block.level}`), { dir: block.direction }, block.spans.map(spanNode));
    case "code":
      return codeNode(block.code, block.language);
    case "math":
      return formulaNode(block.source, true);
    case "quote":
      return element("blockquote", { dir: block.direction }, block.blocks.map(blockNode));
    case "list":
      return listNode(block);
    case "table":
      return tableNode(block);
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
  // The button outlives this call while the code grows, so it reads what is shown.
  /** @type {HTMLElement} */
  const copy = copyButton("Copy the code", () => copy.closest("figure")?.querySelector("code")?.textContent ?? "");
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", { dir: "ltr" }, caption, element("pre", { tabIndex: 0 }, element("code", {}, pieces)));
}

/** @param {Block & { type: "list" }} list */
function listNode({ direction: dir, start, items }) {
  const nodes = items.map(({ checked, blocks }) => {
    if (checked === null) return element("li", {}, blocks.map(blockNode));
    const box = element("input", { type: "checkbox", disabled: true, defaultChecked: checked, ariaLabel: "Done" });
    return element("li", { className: "task" }, box, blocks.map(blockNode));
  });
  return start === null ? element("ul", { dir }, nodes) : element("ol", { dir, start }, nodes);
}

/** @param {Block & { type: "table" }} table */
function tableNode({ direction: dir, alignments, rows }) {
  const rowNodes = rows.map((cells, row) => {
    const cellNodes = cells.map((spans, column) => {
      return element(row === 0 ? "th" : "td", { className: alignments[column] ?? "" }, spans.map(spanNode));
    });
    return element("tr", {}, cellNodes);
  });
  return element("table", { dir }, rowNodes);
}

/** @param {TextSpan} span */
function spanNode({ text, bold, italic, struck, code, math, link }) {
  /** @type {Node | string} */
  let node = math ? formulaNode(text, false) : code ? element("code", { dir: "auto" }, text) : text;
  if (bold) node = element("strong", {}, node);
  if (italic) node = element("em", {}, node);
  if (struck) node = element("s", {}, node);
  return link ? element("a", { href: link, title: link, target: "_blank", rel: "noreferrer" }, node) : node;
}
