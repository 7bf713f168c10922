// Tracks whether the images have been visible long enough to be seen. Earlier input is discarded.

import { setMessage } from "../actions/tasks.js";
import { isBusy } from "../state/selectors.js";
import { findElement, getMain } from "../utils/dom.js";
import { isLoaded } from "./images.js";
import { reportMissingImages } from "./missing-images.js";

// Times since the images loaded. A key press for one image needs the level "glanced"; a whole grid,
// or the second click of a double-click, needs "seen".
const DELAYS_MS = { glanced: 250, seen: 600 };
const main = getMain();
let controller = new AbortController();

export function resetExposure() {
  controller.abort();
  controller = new AbortController();
  delete main.dataset.exposure;
}

/**
 * Restarts the timers once the images in `container` have loaded or failed.
 * @param {Element} container
 */
export async function watchImages(container) {
  resetExposure();
  const [{ signal }, images] = [controller, [...container.querySelectorAll("img")]];
  await Promise.allSettled(images.map((image) => image.decode()));
  if (signal.aborted) return;
  main.dataset.exposure = "loaded";
  reportMissingImages(images);
  for (const [level, delay] of Object.entries(DELAYS_MS)) {
    setTimeout(() => signal.aborted || (main.dataset.exposure = level), delay);
  }
}

/**
 * Returns whether input is accepted, and tells the user if it is not.
 * @param {boolean} needsLongExposure
 */
export function checkExposure(needsLongExposure) {
  const { exposure } = main.dataset;
  const isExposed = !isBusy() && (exposure === "seen" || (exposure === "glanced" && !needsLongExposure));
  if (!isExposed) setMessage("That was too soon after the screen changed, so it was ignored.");
  return isExposed;
}

/**
 * Returns whether `node` has a loaded image and is wholly inside the viewport, even when pinch-zoomed.
 * @param {Element} node
 */
export function isShown(node) {
  if (!visualViewport) return false;
  const [box, frame] = [node, main].map((part) => part.getBoundingClientRect());
  const { offsetLeft, offsetTop, width, height } = visualViewport;
  return (
    isLoaded(findElement("img", HTMLImageElement, node)) &&
    box.height > 0 &&
    box.left + 1 >= Math.max(frame.left, offsetLeft) &&
    box.top + 1 >= Math.max(frame.top, offsetTop) &&
    box.right - 1 <= Math.min(frame.right, offsetLeft + width) &&
    box.bottom - 1 <= Math.min(frame.bottom, offsetTop + height)
  );
}
