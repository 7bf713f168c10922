// The grid's cursor and its unsaved marks.

/** @import { Choice, ImageItem } from "../state/types.js" */

import { createLabelChoice, DROP, isSameChoice } from "../state/choices.js";
import { getTileChoice, isBusy, listTileItems } from "../state/selectors.js";
import { emitEvent, state, updateState } from "../state/store.js";
import { recordStep } from "./steps.js";

/** @param {number} index */
export const setCursor = (index) => updateState({ cursor: Math.max(0, Math.min(state.tileCount - 1, index)) }, "marks");

/**
 * Sets the cursor, and has the view focus its tile.
 * @param {number} index
 */
export function moveCursor(index) {
  setCursor(index);
  emitEvent("cursor-moved");
}

/** @param {number} tileCount */
export function setTileCount(tileCount) {
  updateState({ tileCount });
  setCursor(state.cursor);
}

/**
 * @param {ImageItem} item
 * @param {Choice} choice
 * @param {number} cursorOffset
 */
export function markItem(item, choice, cursorOffset = 0) {
  if (isBusy()) return;
  recordStep({ marks: [[item.row, state.marks.get(item.row) ?? null, choice]] });
  if (cursorOffset) moveCursor(state.cursor + cursorOffset);
  else emitEvent("marks");
}

/** @param {(item: ImageItem) => Choice | null} choose */
export function markAllTiles(choose) {
  if (isBusy()) return;
  recordStep({ marks: listTileItems().map((item) => [item.row, state.marks.get(item.row) ?? null, choose(item)]) });
  emitEvent("marks");
}

/** @param {ImageItem} item */
export function cycleMark(item) {
  const options = [createLabelChoice(item.suggested), createLabelChoice(item.label), DROP].filter((option) => option !== null);
  const index = options.findIndex((option) => isSameChoice(option, getTileChoice(item)));
  markItem(item, options[(index + 1) % options.length]);
}
