import { WarpweftError } from "../package/src/index.js";
import { App } from "./app.js";
import { addIcons } from "./dom.js";
import { notify } from "./notices.js";

addIcons();
await new App().start();

// Said at once, before anybody spends time on choosing a model.
if (!(await navigator.gpu?.requestAdapter())) {
  const cause = isSecureContext ? "it offers no WebGPU adapter" : "WebGPU needs a page from HTTPS or from localhost";
  notify("This browser cannot run a model.", new WarpweftError("no-webgpu", cause));
}
