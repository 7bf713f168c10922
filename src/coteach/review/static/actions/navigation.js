// Changes the view, queue, filter and mode, which the URL fragment stores.

/** @import { PageLocation } from "../state/types.js" */

import { isClassQueue, isGrid, normaliseLocation } from "../state/selectors.js";
import { DEFAULT_LOCATION, emitEvent, state, updateState } from "../state/store.js";
import { refreshView } from "./loading.js";
import { storeSteps } from "./steps.js";
import { runTask } from "./tasks.js";

/** @type {(keyof PageLocation)[]} */
const QUERY_KEYS = ["queue", "label", "suggested", "search"];

/** An address with a queue, a filter or a mode, and no view, is one of the queue. */
export function readUrlLocation() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { ...DEFAULT_LOCATION, ...(Object.keys(given).length ? { view: "queue" } : {}), ...given };
}

export const restoreLocation = () => updateState({ location: readUrlLocation() });

/**
 * @param {Partial<PageLocation>} changes
 * @param {boolean} isNewEntry Whether the browser's history gets a new entry.
 */
export function setLocation(changes, isNewEntry = true) {
  const previous = state.location;
  updateState({ location: normaliseLocation({ ...previous, ...changes }) });
  if (isClassQueue()) updateState({ location: { ...state.location, label: state.location.label || state.overview.classes[0], suggested: "" } });
  // A skip applies to one queue and filter only.
  if (QUERY_KEYS.some((key) => previous[key] !== state.location[key])) updateState({ skipped: new Set() });
  const defaults = new URLSearchParams(DEFAULT_LOCATION);
  const entries = Object.entries(state.location).filter(([key, value]) => key === "view" || value !== defaults.get(key));
  history[isNewEntry ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(entries)}`);
  storeSteps();
  emitEvent("location");
}

/**
 * @param {Partial<PageLocation> | (() => Partial<PageLocation>)} changes A function is called when the task starts.
 * @param {boolean} isNewEntry
 */
export const navigate = (changes, isNewEntry = true) =>
  runTask(() => {
    setLocation(typeof changes === "function" ? changes() : changes, isNewEntry);
    return refreshView();
  });

/**
 * @param {string} queue
 * @param {Partial<PageLocation>} changes
 */
export const openQueue = (queue, changes = {}) => navigate({ view: "queue", queue, label: "", suggested: "", search: "", ...changes });

/**
 * @param {"similar" | "search" | "selection"} queue
 * @param {string} search
 */
export const openMatches = (queue, search) => openQueue(queue, { search, mode: "grid" });

/** @param {number[]} rows */
export function openSelection(rows) {
  const search = String(Date.now());
  updateState({ found: { key: `selection ${search}`, rows } });
  openMatches("selection", search);
}

export const toggleMode = () => navigate(() => ({ mode: isGrid() ? "single" : "grid" }));

export const clearSkipped = () =>
  runTask(() => {
    updateState({ skipped: new Set() });
    return refreshView();
  });
