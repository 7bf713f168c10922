// An image at full resolution. Its viewport scrolls, so the arrow keys pan it.

import { getImageUrl } from "../state/selectors.js";
import { createElement, findElement, getButton, getDialog, getElement, getLetter } from "../utils/dom.js";
import { describeZoomedRow, mountZoomActions } from "./zoom-actions.js";

const ZOOM_FACTOR = 1.5;
const MAX_SCALE = 32;
/** @type {Record<string, string>} */
const BUTTON_IDS = {
  ...{ "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit", 1: "zoom-actual", z: "zoom-close" },
  ...{ a: "zoom-accept", k: "zoom-keep", c: "zoom-other", d: "zoom-drop", f: "zoom-similar" },
};
const [dialog, viewport, output] = [getDialog("zoom"), getElement("zoom-viewport"), findElement("#zoom-scale", HTMLOutputElement)];
let image = new Image();
let scale = 1;

const getFittingScale = () => Math.min(viewport.offsetWidth / image.naturalWidth, viewport.offsetHeight / image.naturalHeight);

/**
 * @param {number} requestedScale
 * @param {MouseEvent} [anchor] The point that stays fixed; by default the centre.
 */
function setScale(requestedScale, anchor) {
  if (!image.naturalWidth) return;
  const [frame, before] = [viewport, image].map((node) => node.getBoundingClientRect());
  const { clientX, clientY } = anchor ?? { clientX: frame.x + frame.width / 2, clientY: frame.y + frame.height / 2 };
  const fittingScale = getFittingScale();
  scale = Math.max(Math.min(fittingScale, 1), Math.min(requestedScale, Math.max(MAX_SCALE, fittingScale)));
  image.style.width = `${Math.floor(image.naturalWidth * scale)}px`;
  image.classList.toggle("pixelated", scale > 3);
  const after = image.getBoundingClientRect();
  viewport.scrollBy(
    after.x + ((clientX - before.x) * after.width) / before.width - clientX,
    after.y + ((clientY - before.y) * after.height) / before.height - clientY,
  );
  output.value = `${Math.round(100 * scale)}% of ${image.naturalWidth} × ${image.naturalHeight}`;
}

/** @param {number} row */
export function openZoom(row) {
  image = createElement("img", { src: getImageUrl(row, "full"), alt: "The image at full resolution", draggable: false });
  image.onload = () => setScale(getFittingScale());
  image.onerror = () => (output.value = "It cannot be loaded.");
  output.value = "Loading…";
  viewport.replaceChildren(image);
  describeZoomedRow(row);
  dialog.showModal();
}

/**
 * @param {PointerEvent} a
 * @param {PointerEvent} b
 */
const measureDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;

// One pointer pans, and two pinch.
function bindPointers() {
  /** @type {Map<number, PointerEvent>} */
  const lastEvents = new Map();
  viewport.onpointerdown = (event) => {
    viewport.setPointerCapture(event.pointerId);
    lastEvents.set(event.pointerId, event);
  };
  viewport.onlostpointercapture = (event) => lastEvents.delete(event.pointerId);
  viewport.onpointermove = (event) => {
    const previous = lastEvents.get(event.pointerId);
    if (!previous) return;
    const other = [...lastEvents.values()].find((pointer) => pointer !== previous);
    if (other) setScale((scale * measureDistance(event, other)) / measureDistance(previous, other), other);
    else viewport.scrollBy(previous.clientX - event.clientX, previous.clientY - event.clientY);
    lastEvents.set(event.pointerId, event);
  };
}

export function mountZoom() {
  /** @type {Record<string, () => void>} */
  const handlers = {
    "zoom-in": () => setScale(scale * ZOOM_FACTOR),
    "zoom-out": () => setScale(scale / ZOOM_FACTOR),
    "zoom-fit": () => setScale(getFittingScale()),
    "zoom-actual": () => setScale(1),
  };
  for (const [id, handler] of Object.entries(handlers)) getElement(id).onclick = handler;
  dialog.onkeydown = (event) => {
    const id = BUTTON_IDS[getLetter(event)];
    if (!id || event.ctrlKey || event.metaKey || event.repeat) return;
    event.preventDefault(); // Otherwise the letter is typed into the picker that it opens.
    getButton(id).click();
  };
  mountZoomActions();
  viewport.addEventListener("wheel", (event) => {
    event.preventDefault();
    setScale(scale * ZOOM_FACTOR ** -Math.max(-1, Math.min(1, event.deltaY / 100)), event);
  });
  bindPointers();
}
