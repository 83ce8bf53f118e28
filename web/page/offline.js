// The page's side of the service worker: installing it, and moving to a new release.

import { announce } from "./notices.js";

/**
 * @param {() => Promise<void>} finishWork resolves once nothing would be lost by a reload
 */
export async function workOffline(finishWork) {
  // A private window may have no service workers, and the page then works online.
  const registration = await navigator.serviceWorker
    ?.register("service-worker.js", { updateViaCache: "none" })
    .catch(() => undefined);
  if (!registration) return;

  /** @param {ServiceWorker | null} next */
  const watch = (next) => {
    // The first worker holds the release that is running already.
    if (!next || !registration.active) return;
    const look = () => {
      if (next.state === "installed") {
        announce("A new version of this page is ready.", { label: "Update", run: () => next.postMessage("take over") });
      }
      // Every tab reloads, since its scripts must not start a worker of another release.
      if (next.state === "activated") finishWork().then(() => location.reload());
    };
    next.onstatechange = look;
    look();
  };
  watch(registration.installing ?? registration.waiting);
  registration.onupdatefound = () => watch(registration.installing);
  // An installed app may stay open for weeks.
  document.addEventListener("visibilitychange", () => document.hidden || registration.update().catch(() => {}));
}

/** Has the files that only replies and attachments need stored too. A visitor who loads no model is spared them. */
export async function keepWholePage() {
  (await navigator.serviceWorker?.ready)?.active?.postMessage("keep all");
}
