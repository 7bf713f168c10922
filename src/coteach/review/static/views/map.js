// The map's canvas. Its dots are written straight into the pixels, so that 50,000 redraw within a frame.

/** @typedef {[x: number, y: number]} Point */

import { openSelection } from "../actions/navigation.js";
import { getImageUrl } from "../state/selectors.js";
import { state } from "../state/store.js";
import { findElement } from "../utils/dom.js";
import { openZoom } from "./zoom.js";

const [NEUTRAL, WRONG] = [[150, 158, 172], [214, 48, 32]];
const MARGIN = 0.03;
const MAX_SCALE = 64;
const PICK_DISTANCE = 8;
const canvas = findElement("#map", HTMLCanvasElement);
const lassoLine = findElement("#lasso polygon", SVGPolygonElement);
const preview = findElement("#map-preview", HTMLImageElement);
// The view maps a position from 0 to 1 to `offset + scale * position`, as a share of the canvas.
const view = { scale: 1 - 2 * MARGIN, offset: [MARGIN, MARGIN] };
let colours = new Uint32Array();
/** @type {number[]} */
let drawingOrder = [];
let isFrameRequested = false;

/** @param {number[]} channels */
const packColour = (channels) => new Uint32Array(Uint8Array.from([...channels, 255]).buffer)[0];

/** Returns each dot's position in CSS pixels. */
function locateDots() {
  const { xs = [], ys = [], extent = 1 } = state.map ?? {};
  const sides = [canvas.clientWidth, canvas.clientHeight];
  return [xs, ys].map((values, axis) => values.map((value) => (view.offset[axis] + (view.scale * value) / extent) * sides[axis]));
}

function paintDots() {
  isFrameRequested = false;
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
  if (!width || !height) return;
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  const [pixels, [xs, ys]] = [new Uint32Array(image.data.buffer), locateDots()];
  const side = Math.round(devicePixelRatio * Math.max(2, Math.min(7, (250 * view.scale) / Math.sqrt(xs.length))));
  for (const index of drawingOrder) {
    const left = Math.round(xs[index] * devicePixelRatio - side / 2);
    const top = Math.round(ys[index] * devicePixelRatio - side / 2);
    if (left < 0 || top < 0 || left + side > width || top + side > height) continue;
    for (let y = top; y < top + side; y++) pixels.fill(colours[index], y * width + left, y * width + left + side);
  }
  canvas.getContext("2d")?.putImageData(image, 0, 0);
}

function requestPaint() {
  if (!isFrameRequested) requestAnimationFrame(paintDots);
  isFrameRequested = true;
}

/** @param {boolean} isByLabel */
export function drawMap(isByLabel) {
  if (!state.map) return;
  const { labels, classes, percents_wrong: percents } = state.map;
  const byLabel = classes.map(([, colour]) => packColour([1, 3, 5].map((start) => parseInt(colour.slice(start, start + 2), 16))));
  const byPercent = Array.from({ length: 101 }, (_, percent) => packColour(NEUTRAL.map((low, c) => low + ((WRONG[c] - low) * percent) / 100)));
  colours = Uint32Array.from(labels, (label, index) => (isByLabel ? (byLabel[label] ?? byPercent[0]) : byPercent[percents[index]]));
  drawingOrder = [...labels.keys()].sort((a, b) => (isByLabel ? 0 : percents[a] - percents[b]));
  paintDots();
}

/** @param {Point} point */
function findNearestRow([x, y]) {
  const [xs, ys] = locateDots();
  let [nearest, minDistance] = [-1, PICK_DISTANCE ** 2];
  for (let index = 0; index < xs.length; index++) {
    const distance = (xs[index] - x) ** 2 + (ys[index] - y) ** 2;
    if (distance < minDistance) [nearest, minDistance] = [index, distance];
  }
  return state.map?.rows[nearest];
}

/**
 * Returns the rows inside `corners`, the most suspect first.
 * @param {Point[]} corners
 */
function findEnclosedRows(corners) {
  const [path, [xs, ys], context] = [new Path2D(`M${corners.join("L")}Z`), locateDots(), canvas.getContext("2d")];
  return (state.map?.rows ?? []).filter((_, index) => context?.isPointInPath(path, xs[index], ys[index])).sort((a, b) => a - b);
}

/** @param {WheelEvent} event */
function zoomView(event) {
  event.preventDefault();
  const scale = Math.max(1 - 2 * MARGIN, Math.min(MAX_SCALE, view.scale * 2 ** (-event.deltaY / 300)));
  const anchor = [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
  const offset = view.offset.map((value, axis) => anchor[axis] - ((anchor[axis] - value) * scale) / view.scale);
  view.scale = scale;
  setOffset(offset);
}

/** @param {number[]} offset */
function setOffset(offset) {
  view.offset = offset.map((value) => Math.max(1 - MARGIN - view.scale, Math.min(MARGIN, value)));
  requestPaint();
}

/** @param {number | undefined} row */
function showPreview(row) {
  preview.hidden = row === undefined;
  if (row !== undefined) preview.src = getImageUrl(row, "small");
}

export function mountMap() {
  /** @type {Point[]} */
  let corners = [];
  /** @param {Point[]} points */
  const setCorners = (points) => lassoLine.setAttribute("points", (corners = points).join(" "));
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    setCorners(event.shiftKey || event.button ? [] : [[event.offsetX, event.offsetY]]);
  };
  canvas.onpointermove = ({ offsetX, offsetY, movementX, movementY, buttons }) => {
    if (corners.length) setCorners([...corners, [offsetX, offsetY]]);
    else if (buttons) setOffset([view.offset[0] + movementX / canvas.clientWidth, view.offset[1] + movementY / canvas.clientHeight]);
    else showPreview(findNearestRow([offsetX, offsetY]));
  };
  canvas.onpointerup = () => {
    const [start] = corners;
    const isLasso = corners.some(([x, y]) => Math.hypot(x - start[0], y - start[1]) > PICK_DISTANCE);
    const [rows, row] = isLasso ? [findEnclosedRows(corners), undefined] : [[], start && findNearestRow(start)];
    setCorners([]);
    if (rows.length) openSelection(rows);
    else if (row !== undefined) openZoom(row);
  };
  canvas.onpointercancel = () => setCorners([]);
  canvas.onpointerleave = () => showPreview(undefined);
  canvas.addEventListener("wheel", zoomView);
  new ResizeObserver(requestPaint).observe(canvas);
}
