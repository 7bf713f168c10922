// Records marks, skips and saves on one undo stack, and keeps them in sessionStorage across reloads.

/** @import { Effects } from "../state/types.js" */

import { state, updateState } from "../state/store.js";

const MAX_STEP_COUNT = 500;

// The path contains the server's token, and step ids are valid for one server only.
const getStorageKey = () => `${location.pathname} ${state.overview.run}`;

export function storeSteps() {
  const { marks, skipped, postponed, found, undoSteps, redoSteps } = state;
  const stored = { marks: [...marks], skipped: [...skipped], postponed: [...postponed], found, undoSteps, redoSteps };
  sessionStorage.setItem(getStorageKey(), JSON.stringify(stored));
}

export function restoreSteps() {
  const stored = JSON.parse(sessionStorage.getItem(getStorageKey()) ?? "{}");
  const { marks, skipped, postponed, found = { key: "", rows: [] }, undoSteps = [], redoSteps = [] } = stored;
  updateState({ marks: new Map(marks), skipped: new Set(skipped), postponed: new Set(postponed), found, undoSteps, redoSteps });
}

/**
 * @param {Effects} effects
 * @param {boolean} isUndo
 */
export function applyEffects(effects, isUndo) {
  const [marks, skipped, postponed] = [new Map(state.marks), new Set(state.skipped), new Set(state.postponed)];
  for (const [row, before, after] of effects.marks ?? []) {
    const mark = isUndo ? before : after;
    if (mark) marks.set(row, mark);
    else marks.delete(row);
  }
  for (const row of effects.skipped ?? []) skipped[isUndo ? "delete" : "add"](row);
  for (const row of effects.postponed ?? []) postponed[isUndo ? "delete" : "add"](row);
  updateState({ marks, skipped, postponed });
}

/** @param {Effects & {step?: number}} entry */
export function recordStep(entry) {
  applyEffects(entry, false);
  updateState({ undoSteps: [...state.undoSteps.slice(1 - MAX_STEP_COUNT), { ...entry, location: state.location }], redoSteps: [] });
  storeSteps();
}
