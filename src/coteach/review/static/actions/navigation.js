// Changes the view, queue, filter and mode, which the URL fragment stores.

/** @import { PageLocation } from "../state/types.js" */

import { isBrowsing, isGrid, normaliseLocation } from "../state/selectors.js";
import { DEFAULT_LOCATION, emitEvent, state, updateState } from "../state/store.js";
import { refreshView } from "./loading.js";
import { storeSteps } from "./steps.js";
import { runTask } from "./tasks.js";

/** @type {(keyof PageLocation)[]} */
const QUERY_KEYS = ["queue", "label", "suggested"];

export const readUrlLocation = () => ({ ...DEFAULT_LOCATION, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

export const restoreLocation = () => updateState({ location: readUrlLocation() });

/**
 * @param {Partial<PageLocation>} changes
 * @param {boolean} isNewEntry Whether the browser's history gets a new entry.
 */
export function setLocation(changes, isNewEntry = true) {
  const previous = state.location;
  updateState({ location: normaliseLocation({ ...previous, ...changes }) });
  if (isBrowsing()) updateState({ location: { ...state.location, label: state.location.label || state.overview.classes[0], suggested: "" } });
  // A skip applies to one queue and filter only.
  if (QUERY_KEYS.some((key) => previous[key] !== state.location[key])) updateState({ skipped: new Set() });
  const defaults = new URLSearchParams(DEFAULT_LOCATION);
  const entries = Object.entries(state.location).filter(([key, value]) => value !== defaults.get(key));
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

export const toggleMode = () => navigate(() => ({ mode: isGrid() ? "single" : "grid" }));

export const clearSkipped = () =>
  runTask(() => {
    updateState({ skipped: new Set() });
    return refreshView();
  });
