import { isGrid, listTileItems } from "../state/selectors.js";
import { emitEvent, state, updateState } from "../state/store.js";
import { moveCursor } from "./grid.js";
import { refreshView } from "./loading.js";
import { setLocation } from "./navigation.js";
import { postChange, resolveConflicts } from "./saving.js";
import { applyEffects, storeSteps } from "./steps.js";
import { runTask, setMessage } from "./tasks.js";

/**
 * Reverses the last step of one stack, and pushes it onto the other.
 * @param {"undoSteps" | "redoSteps"} source
 * @param {"undoSteps" | "redoSteps"} destination
 */
async function reverseStep(source, destination) {
  const [entry, isUndo] = [state[source].at(-1), source === "undoSteps"];
  if (!entry) return;
  const result = entry.step === undefined ? null : await postChange("revert", { step: entry.step });
  const isOtherLocation = JSON.stringify(entry.location) !== JSON.stringify(state.location);
  if (isOtherLocation && state.location.view === "queue") setLocation(entry.location);
  applyEffects(entry, isUndo);
  updateState({ [source]: state[source].slice(0, -1), [destination]: [...state[destination], { ...entry, step: result?.step }] });
  storeSteps();
  setMessage(`${isUndo ? "Undone" : "Redone"}: the last ${result ? "save" : entry.skipped ? "skip" : "mark"}.`);
  if (result) return resolveConflicts(result.conflicts);
  if (isOtherLocation || entry.skipped || !isGrid()) return refreshView();
  const index = listTileItems().findIndex(({ row }) => row === entry.marks?.[0][0]);
  if (index >= 0) moveCursor(index);
  else emitEvent("marks");
}

export const undoStep = () => runTask(() => reverseStep("undoSteps", "redoSteps"));
export const redoStep = () => runTask(() => reverseStep("redoSteps", "undoSteps"));
