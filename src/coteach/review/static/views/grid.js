// A screen of tiles, each with the choice that saving will send.

/** @import { ImageItem } from "../state/types.js" */

import { cycleMark, moveCursor, setCursor, setTileCount } from "../actions/grid.js";
import { getTileChoice, isBrowsing, listImageItems } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, findElement, getElement } from "../utils/dom.js";
import { watchImages } from "./exposure.js";
import { createImage } from "./images.js";
import { fitTiles, getColumnCount } from "./layout.js";
import { renderChoice, renderShortName } from "./names.js";
import { openZoom } from "./zoom.js";

const CAPTION_LINE_COUNT = 2;
const grid = getElement("grid");

export function listTiles() {
  const items = listImageItems();
  return [...grid.children].map((node, index) => ({ node, item: items[index] }));
}

/**
 * @param {ImageItem} item
 * @param {number} index
 */
function renderTile(item, index) {
  const label = item.is_dropped ? "dropped" : renderShortName(item.label);
  const handleClick = () => {
    moveCursor(index);
    cycleMark(item);
  };
  const mark = createButton(createImage(item.row, "small", item.image), handleClick, {
    className: "mark",
    title: item.image,
    onfocus: () => setCursor(index),
  });
  mark.append(createElement("span", { className: "line was" }, label), createElement("span", { className: "line verdict" }));
  const zoom = createButton("+", () => openZoom(item.row), { className: "magnify", tabIndex: -1, ariaLabel: "Look closer" });
  return createElement("div", { className: "tile" }, mark, zoom);
}

export function drawGrid(isResize = false) {
  const items = listImageItems();
  const tileCount = fitTiles(grid, items.length, CAPTION_LINE_COUNT);
  if (isResize && tileCount === grid.children.length) return;
  const hadFocus = grid.contains(document.activeElement);
  grid.replaceChildren(...items.slice(0, tileCount).map(renderTile));
  setTileCount(tileCount);
  if (hadFocus) focusCurrentTile();
  watchImages(grid);
}

function drawMarks() {
  for (const [index, { node, item }] of listTiles().entries()) {
    const choice = getTileChoice(item);
    const kind = !choice ? "open" : choice.action === "drop" ? "drop" : choice.label === item.label ? "keep" : "change";
    const verdict = { open: [isBrowsing() ? "" : "undecided"], drop: ["drop"], keep: ["keep"], change: ["→ ", renderChoice(choice)] };
    node.className = `tile ${kind}${index === state.cursor ? " current" : ""}`;
    findElement(".verdict", HTMLElement, node).replaceChildren(...verdict[kind]);
  }
}

const focusCurrentTile = () => grid.children[state.cursor]?.querySelector("button")?.focus();

/**
 * Returns the cursor offset of an arrow key, or 0 for another key or a hidden grid.
 * @param {string} key
 */
export function getArrowOffset(key) {
  const columnCount = getColumnCount(grid);
  return grid.hidden ? 0 : ({ ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key] ?? 0);
}

export function mountGrid() {
  subscribe(["marks"], drawMarks);
  subscribe(["cursor-moved"], focusCurrentTile);
}
