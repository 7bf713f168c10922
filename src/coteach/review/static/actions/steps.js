// Records marks, skips and saves on one undo stack, and keeps them in sessionStorage across reloads.

/** @import { Effects } from "../state/types.js" */

import { state, updateState } from "../state/store.js";

const MAX_STEP_COUNT = 500;

// The path contains the server's token, and step ids are valid for one server only.
const getStorageKey = () => `${location.pathname} ${state.overview.run}`;

export function storeSteps() {
  const { marks, skipped, undoSteps, redoSteps } = state;
  sessionStorage.setItem(getStorageKey(), JSON.stringify({ marks: [...marks], skipped: [...skipped], undoSteps, redoSteps }));
}

export function restoreSteps() {
  const { marks, skipped, undoSteps = [], redoSteps = [] } = JSON.parse(sessionStorage.getItem(getStorageKey()) ?? "{}");
  updateState({ marks: new Map(marks), skipped: new Set(skipped), undoSteps, redoSteps });
}

/**
 * @param {Effects} effects
 * @param {boolean} isUndo
 */
export function applyEffects(effects, isUndo) {
  const [marks, skipped] = [new Map(state.marks), new Set(state.skipped)];
  for (const [row, before, after] of effects.marks ?? []) {
    const mark = isUndo ? before : after;
    if (mark) marks.set(row, mark);
    else marks.delete(row);
  }
  for (const row of effects.skipped ?? []) skipped[isUndo ? "delete" : "add"](row);
  updateState({ marks, skipped });
}

/** @param {Effects & {step?: number}} entry */
export function recordStep(entry) {
  applyEffects(entry, false);
  updateState({ undoSteps: [...state.undoSteps.slice(1 - MAX_STEP_COUNT), { ...entry, location: state.location }], redoSteps: [] });
  storeSteps();
}
