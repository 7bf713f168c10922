// Decisions on images and classes. The caller has checked that the user has seen the images.

/** @import { Choice, HistoryEntry, ImageChoice, ImageItem, MarkChange } from "../state/types.js" */

import { getCurrentItem, getTileChoice, isBrowsing, isBusy, isGrid, listTileItems } from "../state/selectors.js";
import { state } from "../state/store.js";
import { postJson } from "./api.js";
import { refreshView } from "./loading.js";
import { saveChange, saveChoices } from "./saving.js";
import { recordStep } from "./steps.js";
import { runTask, setMessage } from "./tasks.js";

/** @typedef {(item: ImageItem) => Choice | null} Chooser Returns an image's choice, or null to leave it undecided. */

/**
 * @param {ImageItem[]} items
 * @param {Chooser} choose
 * @returns {ImageChoice[]}
 */
const buildChoices = (items, choose) =>
  items.flatMap(/** @returns {ImageChoice[]} */ (item) => {
    const choice = choose(item);
    if (choice?.action !== "label" || !item.tags) return choice ? [{ ...choice, image: item.image, version: item.version, tag: item.tag }] : [];
    return item.tags.map(({ name, version, is_present, is_proposed }) => {
      const hasTag = choice.label === item.label ? is_present : is_proposed;
      return { ...choice, label: hasTag ? name : `no ${name}`, image: item.image, version, tag: name };
    });
  });

/**
 * @param {ImageItem[]} items
 * @returns {MarkChange[]}
 */
const listMarkRemovals = (items) => items.filter(({ row }) => state.marks.has(row)).map(({ row }) => [row, state.marks.get(row) ?? null, null]);

/**
 * @param {ImageItem} item
 * @param {Choice} choice
 */
export function saveImage(item, choice) {
  const effects = { marks: listMarkRemovals([item]), skipped: isBrowsing() ? [item.row] : [] };
  const description = [{ choice }, { savedRows: [item.row] }];
  runTask(() => saveChange("decisions", { choices: buildChoices([item], () => choice) }, description, effects));
}

/**
 * @param {ImageItem[]} members
 * @param {Chooser} choose
 */
export function saveSet(members, choose) {
  const choices = buildChoices(members, choose);
  runTask(() => saveChoices(choices, members.filter(choose).map(({ row }) => row)));
}

/**
 * Undecided tiles are skipped, so that the next screen does not repeat them.
 * @param {ImageItem[]} items
 */
export function saveTiles(items) {
  const choices = buildChoices(items, getTileChoice);
  const skipped = items.filter((item) => isBrowsing() || !buildChoices([item], getTileChoice).length).map(({ row }) => row);
  const marks = listMarkRemovals(items);
  runTask(() => saveChoices(choices, items.filter(getTileChoice).map(({ row }) => row), { marks, skipped }));
}

export function skipScreen() {
  const item = getCurrentItem();
  if (isBusy() || !item) return;
  const rows = (isGrid() ? listTileItems() : [item]).map(({ row }) => row);
  recordStep({ skipped: rows, postponed: isBrowsing() ? [] : rows.filter((row) => !state.postponed.has(row)) });
  setMessage("Skipped.");
  runTask(refreshView);
}

/**
 * @param {HistoryEntry} entry
 * @param {Choice} choice
 */
export const changeDecision = ({ image, version, renamed_class, tag }, choice) =>
  runTask(() => saveChange("decisions", { choices: [{ ...choice, image, version, renamed_class, tag }] }, [{ choice }]));

/**
 * Resolves to the server's reason for refusing it, or else to an empty string.
 * @param {"rename" | "move-block"} endpoint
 * @param {string} label
 * @param {string} other
 */
export const saveClassChange = (endpoint, label, other) =>
  runTask(() => saveChange(endpoint, { label, other }, [{ className: label }, " → ", { className: other }])).then(() => state.error);

/**
 * Resolves to the class's name as the run has it, or to an empty string if it is refused.
 * @param {string} text
 */
export async function addClass(text) {
  let name = "";
  await runTask(async () => (name = await postJson("add-class", { text })));
  return name;
}
