// Makes elements. Strings only ever become text nodes, so nothing that a model or a file says can become markup.

/** Outlines on a grid of 24. */
const ICONS = {
  check: "M5 13l5 5L20 7",
  chip: "M6 6h12v12H6zM10 10h4v4h-4zM9 3v3M15 3v3M9 18v3M15 18v3M3 9h3M3 15h3M18 9h3M18 15h3",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  file: "M6 3h8l5 5v13H6zM13 3v6h6M10 13h5M10 17h5",
  folder: "M3 5h7l2 3h9v11H3z",
  left: "M14 6l-6 6 6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  redo: "M19 8a8 8 0 1 0 1 5M20 3v5.5h-5.5",
  right: "M10 6l6 6-6 6",
  sliders: "M4 7h8M18 7h2M4 17h2M12 17h8M15 4v6M9 14v6",
  stop: "M8 8h8v8H8z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  up: "M12 19V5M6 11l6-6 6 6",
  upload: "M12 15V4M7 8l5-5 5 5M5 20h14",
};

const COPIED_MS = 1500;

/** @typedef {keyof typeof ICONS} IconName */
/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "innerHTML" | "outerHTML">>} properties
 * @param {(Child | Child[])[]} children
 */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return /** @type {HTMLElementTagNameMap[Tag]} */ (node);
}

/**
 * An element of index.html.
 * @template {keyof HTMLElementTagNameMap} [Tag="div"]
 * @param {string} selector
 * @param {Tag} [tag]
 */
export function find(selector, tag) {
  return /** @type {HTMLElementTagNameMap[Tag]} */ (document.querySelector((tag ?? "") + selector));
}

/** @param {IconName} name */
export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

/** Gives each element of index.html the icon that it names. */
export function addIcons() {
  for (const node of document.querySelectorAll("[data-icon]")) {
    node.prepend(icon(/** @type {IconName} */ (node.getAttribute("data-icon"))));
  }
}

/**
 * @param {IconName} name
 * @param {string} title
 * @param {() => void} onclick
 */
export function iconButton(name, title, onclick) {
  return element("button", { type: "button", className: "icon-only", title, onclick }, icon(name));
}

/**
 * @param {string} title
 * @param {() => string} text gives what there is to copy at the click
 */
export function copyButton(title, text) {
  const button = iconButton("copy", title, async () => {
    await navigator.clipboard.writeText(text());
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), COPIED_MS);
  });
  return button;
}

/**
 * As `replaceChildren`, but a node that stays is not moved, and so keeps its focus, selection and scroll position.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function updateChildren(parent, children) {
  const staying = new Set(children);
  for (const child of [...parent.children]) if (!staying.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/**
 * Makes `shown` look like `wanted`, and keeps the nodes that both have. A click or a selection then survives the growth
 * of a text.
 * @param {ChildNode} shown
 * @param {ChildNode} wanted is taken apart
 * @returns {ChildNode} whichever of them is in the page now
 */
export function patch(shown, wanted) {
  if (shown instanceof Text && wanted instanceof Text && wanted.data.startsWith(shown.data)) {
    shown.appendData(wanted.data.slice(shown.length));
  } else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    shown.replaceWith(wanted);
    return wanted;
  } else if (!(shown instanceof HTMLButtonElement)) {
    const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
    after.forEach((child, index) => (before[index] ? patch(before[index], child) : shown.appendChild(child)));
    for (const child of before.slice(after.length)) child.remove();
  }
  return shown;
}

/**
 * Has the browser save a file.
 * @param {string} name
 * @param {string} type
 * @param {string} text
 */
export function saveFile(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * A screen reader would announce a text again if it were set again.
 * @param {HTMLElement} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
