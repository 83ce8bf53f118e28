// On a narrow screen the sidebar is a drawer, which covers the rest of the page while it is open.

import { find } from "./dom.js";
import { cancelOnEscape } from "./input.js";

/** layout.css has the same width. */
const NARROW = "(max-width: 760px)";

export function setUpDrawer() {
  const leave = () => {
    if (!find("main").inert) return;
    closeDrawer();
    find("#menu").focus();
  };
  find("#menu").onclick = () => {
    setOpen(true);
    find("#close-menu").focus();
  };
  find("#close-menu").onclick = find("#scrim").onclick = matchMedia(NARROW).onchange = leave;
  cancelOnEscape(find("#sidebar"), leave);
}

export const closeDrawer = () => setOpen(false);

/** @param {boolean} isOpen */
function setOpen(isOpen) {
  document.body.classList.toggle("menu-open", isOpen);
  find("main").inert = isOpen;
  find("#menu").ariaExpanded = String(isOpen);
}
