// Sends a change to the server, records it for undo, and has the user resolve any conflict.

/**
 * @import { Conflict, Effects, ImageChoice, MessagePart } from "../state/types.js"
 * @import { SavingEndpoint } from "./api.js"
 */

import { updateState } from "../state/store.js";
import { formatCount } from "../utils/text.js";
import { postJson } from "./api.js";
import { refreshView } from "./loading.js";
import { recordStep } from "./steps.js";
import { setMessage } from "./tasks.js";

/**
 * @param {SavingEndpoint} endpoint
 * @param {object} body
 */
export const postChange = (endpoint, body) =>
  postJson(endpoint, body).catch((error) => {
    throw new Error(`Not saved. ${error.message}`);
  });

/**
 * @param {SavingEndpoint} endpoint
 * @param {object} body
 * @param {MessagePart[]} description
 * @param {Effects} effects The changes to marks and skipped rows that belong to the same undo step.
 */
export async function saveChange(endpoint, body, description, effects = {}) {
  const { step, saved_count: savedCount, conflicts } = await postChange(endpoint, body);
  if (savedCount || effects.skipped?.length) recordStep({ ...effects, step });
  const conflictSummary = `${formatCount(savedCount, "image")}; ${conflicts.length} had been decided elsewhere`;
  setMessage("Saved: ", ...(conflicts.length ? [conflictSummary] : description));
  await resolveConflicts(conflicts);
}

/**
 * @param {ImageChoice[]} choices
 * @param {number[]} savedRows The images that the message shows.
 * @param {Effects} [effects]
 */
export const saveChoices = (choices, savedRows = [], effects = {}) =>
  saveChange("decisions", { choices }, [formatCount(new Set(choices.map(({ image }) => image)).size, "image"), { savedRows }], effects);

/**
 * Saves the conflicting choices that the user confirms, and then reloads the view.
 * @param {Conflict[]} conflicts
 * @returns {Promise<void>}
 */
export async function resolveConflicts(conflicts) {
  if (!conflicts.length) return refreshView();
  /** @type {ImageChoice[]} */
  const choices = await new Promise((resolve) => updateState({ conflictPrompt: { conflicts, resolve } }, "conflicts"));
  updateState({ conflictPrompt: null });
  return choices.length ? saveChoices(choices) : refreshView();
}
