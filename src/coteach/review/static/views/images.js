import { getImageUrl } from "../state/selectors.js";
import { createButton, createElement } from "../utils/dom.js";
import { openZoom } from "./zoom.js";

/**
 * @param {number} row
 * @param {string | null} size If null, the image gets a `data-row`, and the caller sets its source later.
 */
export function createImage(row, size, alt = "") {
  const image = createElement("img", { alt });
  if (size) image.src = getImageUrl(row, size);
  else image.dataset.row = String(row);
  return image;
}

/**
 * @param {number} row
 * @param {string | null} size
 * @param {string} name
 */
export const createZoomableImage = (row, size, name) =>
  createButton(createImage(row, size, name), () => openZoom(row), { className: "zoomable", title: "Look closer" });

/** @param {HTMLImageElement} image */
export const isLoaded = (image) => image.complete && image.naturalWidth > 0;
