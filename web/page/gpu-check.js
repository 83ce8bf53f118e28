// The dialog that checks the GPU, and shows a report to paste into a bug report.

import { checkGpu } from "../package/src/index.js";
import { copyButton, find } from "./dom.js";
import { noticeNode } from "./notices.js";

/** Opens the dialog and runs the check. Closing the dialog ends it. */
export async function showGpuCheck() {
  const [dialog, verdict, text] = [find("#gpu-check", "dialog"), find("#check-verdict"), find("#check-report", "pre")];
  const closing = new AbortController();
  dialog.onclose = () => closing.abort();
  verdict.replaceChildren("Running a small case of every weight format and model family…");
  text.replaceChildren();
  dialog.showModal();
  try {
    const report = await checkGpu({ signal: closing.signal, onResult: (result) => text.append(`${result.text}\n`) });
    text.textContent = report.text;
    const words = report.passed ? "This GPU passes every check." : "This GPU fails some checks. Please report it.";
    verdict.replaceChildren(
      words,
      copyButton("Copy the report", () => report.text),
    );
  } catch (error) {
    if (!closing.signal.aborted) verdict.replaceChildren(noticeNode("The GPU could not be checked.", error));
  }
}
