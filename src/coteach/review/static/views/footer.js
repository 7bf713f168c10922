// The footer's buttons. One that does not apply is disabled instead of hidden, so the layout is stable.

/**
 * @import { ImageItem, SetItem } from "../state/types.js"
 * @import { Child } from "../utils/dom.js"
 */

import { skipScreen } from "../actions/decisions.js";
import { redoStep, undoStep } from "../actions/undo.js";
import { createLabelChoice, DROP, getKeepingChoice } from "../state/choices.js";
import { getCurrentItem, getTileChoice, isBusy, isGrid, isSet, listTileItems } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { getButton, getElement } from "../utils/dom.js";
import { decideCurrentItem, saveGrid } from "./deciding.js";
import { watchImages } from "./exposure.js";
import { renderChoice, renderShortName } from "./names.js";
import { pickLabelChoice } from "./picker.js";

/** @param {ImageItem} member */
const isTraining = (member) => member.split === "train";

/**
 * A leak with both training and held-out copies is fixed by dropping the training copies.
 * @param {ImageItem | SetItem | undefined} item
 */
const dropsTrainingCopies = (item) =>
  state.location.queue === "leaks" && item && isSet(item) && item.members.some(isTraining) && !item.members.every(isTraining);

async function decideOtherClass() {
  if (isBusy()) return;
  const item = getCurrentItem();
  const choice = await pickLabelChoice();
  if (choice && item === getCurrentItem()) decideCurrentItem(() => choice);
  if (isGrid()) watchImages(getElement("grid")); // An extra Enter in the picker must not save the screen.
}

/** @type {Record<string, (event?: MouseEvent) => unknown>} */
const HANDLERS = {
  accept: (event) => decideCurrentItem(() => createLabelChoice(getCurrentItem()?.suggested), event),
  keep: (event) => decideCurrentItem(getKeepingChoice, event),
  other: decideOtherClass,
  drop(event) {
    const isPartial = dropsTrainingCopies(getCurrentItem());
    decideCurrentItem((image) => (isPartial && !isTraining(image) ? null : DROP), event);
  },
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
  if (item && isSet(item)) {
    const isUniform = item.members.every((member) => member.label === item.suggested);
    drawButton("accept", item.suggested && !isUniform, "All: ", ...suggestion);
    drawButton("keep", item.can_differ && item.members.some(getKeepingChoice), "Keep as they are");
    drawButton("drop", true, dropsTrainingCopies(item) ? "Drop in train" : "Drop all");
  } else {
    const kept = item && getKeepingChoice(item);
    drawButton("accept", item?.suggested, "Accept ", ...suggestion);
    drawButton("keep", kept, "Keep ", kept ? renderChoice(kept) : "");
    drawButton("drop", item, "Drop");
  }
  drawButton("other", item);
  drawButton("skip", item && !state.overview.is_sampling);
  const choiceCount = item && isGrid() ? listTileItems().filter(getTileChoice).length : 0;
  drawButton("save", item && isGrid(), choiceCount || !item ? `Save ${choiceCount}` : "Next");
  getButton("save").hidden = !isGrid();
  drawButton("undo", state.undoSteps.length);
  drawButton("redo", state.redoSteps.length);
}

export function mountFooter() {
  subscribe(["screen", "marks", "history", "classes"], drawFooter);
  for (const id of Object.keys(HANDLERS)) getButton(id).onclick = (event) => activateButton(id, event);
}
