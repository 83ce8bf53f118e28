import init from "../package/src/bindings.js";
import { WarpweftError } from "../package/src/index.js";
import { App } from "./app.js";
import { addIcons, find } from "./dom.js";
import { ignoreRepeatedPresses } from "./input.js";
import { notify } from "./notices.js";
import { workOffline } from "./offline.js";

await init().catch((error) => {
  find("#starting").textContent = "The page's WebAssembly could not be fetched. Check your connection, and reload.";
  throw error;
});
addIcons();
ignoreRepeatedPresses();
const app = new App();
await app.start();
workOffline(() => app.finishWork());

// Said at once, before anybody spends time on choosing a model.
if (!(await navigator.gpu?.requestAdapter())) {
  const cause = isSecureContext ? "it offers no WebGPU adapter" : "WebGPU needs a page from HTTPS or from localhost";
  notify("This browser cannot run a model.", new WarpweftError("no-webgpu", cause));
}
