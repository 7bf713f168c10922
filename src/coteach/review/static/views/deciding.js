// Passes a key press or a click on to the actions, but only for images that the user has seen.

/**
 * @import { Chooser } from "../actions/decisions.js"
 * @import { SetItem } from "../state/types.js"
 */

import { saveImage, saveSet, saveTiles } from "../actions/decisions.js";
import { markItem } from "../actions/grid.js";
import { setMessage } from "../actions/tasks.js";
import { getCurrentItem, isGrid, isSet } from "../state/selectors.js";
import { getElement, isRepeatedClick } from "../utils/dom.js";
import { checkExposure, isShown } from "./exposure.js";
import { listTiles } from "./grid.js";

const NOT_SHOWN = "Nothing was saved: an image must be loaded and wholly in view.";

/**
 * @param {Chooser} choose
 * @param {MouseEvent} [event]
 */
export function decideCurrentItem(choose, event) {
  const item = getCurrentItem();
  if (!item) return;
  if (isSet(item)) return decideSet(item, choose, event);
  const choice = choose(item);
  if (!choice) return;
  if (isGrid()) return markItem(item, choice, 1);
  if (!checkExposure(isRepeatedClick(event))) return;
  if (!isShown(getElement("subject"))) return setMessage(NOT_SHOWN);
  saveImage(item, choice);
}

/**
 * @param {SetItem} set
 * @param {Chooser} choose
 * @param {MouseEvent} [event]
 */
function decideSet(set, choose, event) {
  if (!checkExposure(isRepeatedClick(event))) return;
  const figures = [...getElement("members").children];
  if (!figures.every(isShown)) return setMessage(NOT_SHOWN);
  saveSet(set.members.slice(0, figures.length), choose);
}

export function saveGrid() {
  if (!isGrid() || !getCurrentItem() || !checkExposure(true)) return;
  const items = listTiles().filter(({ node }) => isShown(node)).map(({ item }) => item);
  if (!items.length) return setMessage(NOT_SHOWN);
  saveTiles(items);
}
