// Values derived from the state.

/** @import { ImageItem, PageLocation, SetItem } from "./types.js" */

import { createLabelChoice, getKeepingChoice } from "./choices.js";
import { state } from "./store.js";

export const isBusy = () => state.pendingTaskCount > 0;
export const isSetQueue = () => ["conflicts", "leaks"].includes(state.location.queue);
const FOUND_QUEUES = ["similar", "search", "selection"];
export const isFoundQueue = () => FOUND_QUEUES.includes(state.location.queue);
export const isClassQueue = () => ["typical", "atypical"].includes(state.location.queue);
export const isBrowsing = () => isClassQueue() || isFoundQueue();
export const isGrid = () => state.location.mode === "grid" && !isSetQueue();

/**
 * @param {ImageItem | SetItem} item
 * @returns {item is SetItem}
 */
export const isSet = (item) => "members" in item;

export const getCurrentItem = () => state.screen.items.at(isGrid() ? state.cursor : 0);
export const listImageItems = () => state.screen.items.flatMap((item) => (isSet(item) ? [] : [item]));
export const listTileItems = () => listImageItems().slice(0, state.tileCount);

/**
 * Returns the choice that saving the grid will send. An outlier or a browsed image has none until it is marked.
 * @param {ImageItem} item
 */
export function getTileChoice(item) {
  const mark = state.marks.get(item.row);
  const isForAnotherTag = state.overview.tags && mark?.label && ![item.label, item.suggested].includes(mark.label);
  if (mark && !isForAnotherTag) return mark;
  if (isBrowsing()) return null;
  if (item.is_expected_wrong && item.suggested) return createLabelChoice(item.suggested);
  return item.outlier ? null : getKeepingChoice(item);
}

export function listViews() {
  const { is_sampling, tags } = state.overview;
  return ["queue", "history", ...(is_sampling ? [] : ["overview", "find"]), ...(is_sampling || tags ? [] : ["classes"])];
}

export function listQueues() {
  const { queues, is_sampling, tags } = state.overview;
  return [...queues, ...(is_sampling ? [] : ["all"]), ...(is_sampling || tags ? [] : ["typical", "atypical"])];
}

/**
 * Replaces the values that the run does not have, since a URL may be stale or edited.
 * @param {PageLocation} location
 * @returns {PageLocation}
 */
export function normaliseLocation(location) {
  const { classes, renames, is_sampling } = state.overview;
  /** @param {string} name */
  const findClass = (name) => (is_sampling ? "" : (classes.find((c) => c === name || c === renames[name]) ?? ""));
  const queues = listQueues();
  const views = listViews();
  const isValidQueue = [...queues, ...(is_sampling ? [] : ["skipped", ...FOUND_QUEUES])].includes(location.queue);
  return {
    view: views.includes(location.view) ? location.view : "queue",
    queue: isValidQueue ? location.queue : queues[0],
    label: findClass(location.label),
    suggested: findClass(location.suggested),
    mode: location.mode === "grid" ? "grid" : "single",
    search: location.search,
  };
}

/**
 * @param {number} row
 * @param {string} size
 */
export const getImageUrl = (row, size) => `images/${state.overview.run}/${size}/${row}`;
