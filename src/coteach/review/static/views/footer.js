// The footer's buttons. One that does not apply is disabled instead of hidden, so the layout is stable.

/**
 * @import { Chooser } from "../actions/decisions.js"
 * @import { ImageItem, SetItem } from "../state/types.js"
 * @import { Child } from "../utils/dom.js"
 */

import { skipScreen } from "../actions/decisions.js";
import { markAllTiles } from "../actions/grid.js";
import { redoStep, undoStep } from "../actions/undo.js";
import { createLabelChoice, DROP, getKeepingChoice } from "../state/choices.js";
import { getCurrentItem, getTileChoice, isBusy, isGrid, isSet, listTileItems } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createElement, getButton, getElement } from "../utils/dom.js";
import { decideCurrentItem, saveGrid } from "./deciding.js";
import { watchImages } from "./exposure.js";
import { renderChoice, renderShortName } from "./names.js";
import { listClassOptions, pickLabelChoice, pickOption } from "./picker.js";
import { addTag } from "./tags.js";

/**
 * A leak is mended by keeping its copies in the last of the splits train, val and test. One that
 * is alone in its set is dropped.
 * @param {ImageItem | SetItem | undefined} item
 */
function listLeakingSplits(item) {
  if (state.location.queue !== "leaks" || !item || !isSet(item)) return [];
  const splits = ["train", "val", "test"].filter((split) => item.members.some((member) => member.split === split && !member.is_dropped));
  return splits.length > 1 ? splits.slice(0, -1) : splits;
}

/** @param {MouseEvent} [event] */
function dropImages(event) {
  const splits = listLeakingSplits(getCurrentItem());
  decideCurrentItem((image) => (splits.length && !splits.includes(image.split) ? null : DROP), event);
}

/** @param {MouseEvent} [event] */
function acceptProposal(event) {
  if (listLeakingSplits(getCurrentItem()).length) dropImages(event);
  else decideCurrentItem(state.overview.is_sampling ? getKeepingChoice : () => createLabelChoice(getCurrentItem()?.suggested), event);
}

async function markAll() {
  if (isBusy()) return;
  /** @type {(text: string, value: Chooser) => {text: string, parts: Child[], value: Chooser}} */
  const createOption = (text, value) => ({ text, parts: [createElement("i", {}, text)], value });
  /** @type {(name: string) => Chooser} */
  const chooseClass = (name) => () => createLabelChoice(name);
  const { tags } = state.overview;
  const classes = tags ? [createOption("Accept their suggestions", (item) => createLabelChoice(item.suggested))] : listClassOptions().map((option) => ({ ...option, value: chooseClass(option.value) }));
  const options = [createOption("Keep their labels", getKeepingChoice), createOption("Drop them", () => DROP), ...classes];
  const choose = await pickOption("Mark every tile", options, tags ? undefined : chooseClass);
  if (choose) markAllTiles(choose);
  watchImages(getElement("grid"));
}

async function decideOtherClass() {
  if (isBusy()) return;
  const item = getCurrentItem();
  if (state.overview.tags && item && !isSet(item)) return addTag(item);
  const choice = await pickLabelChoice();
  if (choice && item === getCurrentItem()) decideCurrentItem(() => choice);
  if (isGrid()) watchImages(getElement("grid")); // An extra Enter in the picker must not save the screen.
}

/** @type {Record<string, (event?: MouseEvent) => unknown>} */
const HANDLERS = {
  accept: acceptProposal,
  keep: (event) => decideCurrentItem(getKeepingChoice, event),
  other: decideOtherClass,
  drop: dropImages,
  every: markAll,
  skip: skipScreen,
  save: saveGrid,
  undo: undoStep,
  redo: redoStep,
};

/**
 * @param {string} id
 * @param {MouseEvent} [event]
 */
export function activateButton(id, event) {
  // Undo and redo are queued behind the running task, which may be the one that enables them.
  if (!getButton(id).disabled || (isBusy() && ["undo", "redo"].includes(id))) HANDLERS[id](event);
}

/**
 * @param {string} id
 * @param {unknown} isEnabled
 * @param {Child[]} caption
 */
function drawButton(id, isEnabled, ...caption) {
  getButton(id).disabled = !isEnabled;
  if (caption.length) getButton(id).firstElementChild?.replaceChildren(...caption);
}

function drawFooter() {
  const item = state.location.view === "queue" ? getCurrentItem() : undefined;
  const suggestion = item?.suggested ? [renderShortName(item.suggested)] : [];
  const [leakingSplits, { is_sampling }] = [listLeakingSplits(item), state.overview];
  if (leakingSplits.length) {
    drawButton("accept", true, `Drop in ${leakingSplits.join(" and ")}`);
    drawButton("keep", false, "Keep");
    drawButton("drop", true, "Drop");
  } else if (item && isSet(item)) {
    const isUniform = item.members.every((member) => member.label === item.suggested);
    drawButton("accept", item.suggested && !isUniform, "All: ", ...suggestion);
    drawButton("keep", item.can_differ && item.members.some(getKeepingChoice), "Keep as they are");
    drawButton("drop", true, "Drop all");
  } else {
    const kept = item && getKeepingChoice(item);
    if (is_sampling) drawButton("accept", kept, "Yes", ...(kept ? [": ", renderChoice(kept)] : []));
    else drawButton("accept", item?.suggested, "Accept ", ...suggestion);
    drawButton("keep", kept, "Keep ", kept ? renderChoice(kept) : "");
    drawButton("drop", item, "Drop");
  }
  // A button that would repeat the green one is hidden, and its key still works.
  getButton("keep").hidden = is_sampling;
  getButton("drop").style.visibility = leakingSplits.length ? "hidden" : "";
  if (state.overview.tags) drawButton("other", item && !isSet(item) && !isGrid(), "Add a tag…");
  else drawButton("other", item && !leakingSplits.length, is_sampling ? "No…" : "Other…");
  drawButton("every", item && isGrid());
  getButton("every").hidden = !isGrid() || is_sampling;
  drawButton("skip", item && !state.overview.is_sampling);
  const choiceCount = item && isGrid() ? listTileItems().filter(getTileChoice).length : 0;
  drawButton("save", item && isGrid(), choiceCount || !item ? `Save ${choiceCount}` : "Next");
  getButton("save").hidden = !isGrid();
  drawButton("undo", state.undoSteps.length);
  drawButton("redo", state.redoSteps.length);
}

export function mountFooter() {
  subscribe(["screen", "marks", "tags", "history", "classes", "work", "find"], drawFooter);
  for (const id of Object.keys(HANDLERS)) getButton(id).onclick = (event) => activateButton(id, event);
}
