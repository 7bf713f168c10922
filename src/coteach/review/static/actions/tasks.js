// Serialises the actions that call the server, and reports their errors.

/** @import { MessagePart } from "../state/types.js" */

import { state, updateState } from "../state/store.js";

let lastTask = Promise.resolve();

/** @param {() => unknown} task */
export function runTask(task) {
  updateState({ pendingTaskCount: state.pendingTaskCount + 1 }, "tasks");
  lastTask = lastTask
    .then(task)
    .then(() => updateState({ error: "" }, "error"), setError)
    .finally(() => updateState({ pendingTaskCount: state.pendingTaskCount - 1 }, "tasks"));
  return lastTask;
}

/** @param {unknown} error */
export const setError = (error) => updateState({ error: error instanceof Error ? error.message : String(error) }, "error");

/** @param {MessagePart[]} message */
export const setMessage = (...message) => updateState({ message }, "message");
