// What keys and clicks do, all over the page.

/**
 * Makes Enter submit the form of `textarea`, and Shift-Enter start a line.
 * @param {HTMLTextAreaElement} textarea
 */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that key only by this code.
    const belongsToInputMethod = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || belongsToInputMethod) return;
    event.preventDefault();
    textarea.form?.requestSubmit();
  });
}

/** A press often puts another control in its place, which the rest of a double click or a held key must not press. */
export function ignoreRepeatedPresses() {
  let pressed = "";
  /** @param {MouseEvent} event */
  const onClick = (event) => {
    const control = event.target instanceof Element ? event.target.closest("button, label") : null;
    const name = `${control?.getAttribute("title")} ${control?.textContent}`;
    if (event.detail <= 1) pressed = name;
    if (name === pressed || !control) return;
    event.preventDefault();
    event.stopPropagation();
  };
  /** @param {KeyboardEvent} event */
  const onKey = (event) => {
    if (!event.repeat || event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", onClick, { capture: true });
  document.addEventListener("keydown", onKey, { capture: true });
}

/**
 * As `closedby="any"`, but not for the second half of a double click, under which the dialog may have shrunk.
 * @param {HTMLDialogElement} dialog
 */
export function closeOnClickOutside(dialog) {
  dialog.onmousedown = (event) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const isOutside = event.x < left || event.x > right || event.y < top || event.y > bottom;
    if (event.target !== dialog || !isOutside) return;
    event.preventDefault();
    if (event.detail <= 1) dialog.close();
  };
}

/**
 * Makes Escape within `node` call `cancel`, and nothing else.
 * @param {HTMLElement} node
 * @param {() => void} cancel
 */
export function cancelOnEscape(node, cancel) {
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    cancel();
  });
}

/**
 * Makes `button` open the browser's file dialog of `input`.
 * @param {HTMLElement} button
 * @param {HTMLInputElement} input
 * @param {(files: File[]) => void} onChosen
 */
export function chooseFilesWith(button, input, onChosen) {
  button.onclick = () => input.click();
  input.onchange = () => {
    const files = [...(input.files ?? [])];
    input.value = "";
    onChosen(files);
  };
}
