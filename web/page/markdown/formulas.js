// Typesets formulas with KaTeX, which is fetched from this site when the first one is shown.

import { element } from "../dom.js";

/** No command may load or link to anything, and none may make a box that covers the page. */
const OPTIONS = { trust: false, strict: "ignore", maxSize: 20 };

/** @type {HTMLElement[] | undefined} The formulas that wait for KaTeX, once it has been asked for. */
let waiting;

/**
 * The formula stays as it was written while KaTeX is on its way, and if KaTeX cannot read it.
 * @param {string} source in TeX
 * @param {boolean} isDisplayed whether it is a block of its own
 */
export function formulaNode(source, isDisplayed) {
  const node = element(isDisplayed ? "div" : "span", { className: "formula", dir: "ltr", title: source }, source);
  if ("katex" in globalThis) typeset(node);
  else (waiting ??= fetchKatex()).push(node);
  return node;
}

/** @param {HTMLElement} node */
function typeset(node) {
  try {
    Object(globalThis).katex.render(node.title, node, { ...OPTIONS, displayMode: node instanceof HTMLDivElement });
  } catch {
    node.textContent = node.title;
  }
}

/** @returns {HTMLElement[]} a list whose formulas are typeset when KaTeX arrives */
function fetchKatex() {
  /** @type {HTMLElement[]} */
  const formulas = [];
  const address = (/** @type {string} */ name) => new URL(`../katex/${name}`, import.meta.url).href;
  document.head.append(
    element("link", { rel: "stylesheet", href: address("katex.min.css") }),
    element("script", { src: address("katex.min.js"), onload: () => formulas.splice(0).forEach(typeset) }),
  );
  return formulas;
}
