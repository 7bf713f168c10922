// The zoomed image's name and label, and the buttons that decide it.

/** @import { Choice, ImageItem } from "../state/types.js" */

import { saveImage } from "../actions/decisions.js";
import { fetchImageItem } from "../actions/loading.js";
import { openMatches } from "../actions/navigation.js";
import { setError } from "../actions/tasks.js";
import { createLabelChoice, DROP, getKeepingChoice } from "../state/choices.js";
import { isBusy, listImageItems } from "../state/selectors.js";
import { state } from "../state/store.js";
import { findElement, getButton, getDialog, getElement, isRepeatedClick } from "../utils/dom.js";
import { renderFileName, renderShortName } from "./names.js";
import { pickLabelChoice } from "./picker.js";

/** @type {ImageItem | null} */
let item = null;
let zoomedRow = -1;

function drawItem() {
  const { is_sampling } = state.overview;
  // A decision in a spot check joins its sample, and a question's images may change with one.
  const canDecide = item && !getDialog("question").open && (!is_sampling || listImageItems().some(({ row }) => row === zoomedRow));
  getElement("zoom-name").replaceChildren(item ? renderFileName(item.image) : "");
  getElement("zoom-label").replaceChildren(!item ? "" : item.is_dropped ? "dropped" : renderShortName(item.label));
  findElement("#zoom-accept span", HTMLElement).replaceChildren("Accept ", item?.suggested ? renderShortName(item.suggested) : "");
  const enabled = { accept: item?.suggested, keep: item && getKeepingChoice(item), other: !state.overview.tags, drop: true, similar: !is_sampling };
  for (const [name, isEnabled] of Object.entries(enabled)) getButton(`zoom-${name}`).disabled = !(canDecide && isEnabled);
}

/** @param {number} row */
export async function describeZoomedRow(row) {
  const shown = state.location.view === "queue" ? listImageItems().find((other) => other.row === row) : undefined;
  [zoomedRow, item] = [row, shown ?? null];
  drawItem();
  if (shown) return;
  const fetched = await fetchImageItem(row).catch((error) => (setError(error), null));
  if (row !== zoomedRow) return;
  item = fetched;
  drawItem();
}

/** @param {Choice | null} choice */
function decideItem(choice) {
  const { naturalWidth, complete } = findElement("#zoom-viewport img", HTMLImageElement);
  if (!item || !choice || isBusy() || !(complete && naturalWidth)) return;
  getDialog("zoom").close();
  saveImage(item, choice);
}

export function mountZoomActions() {
  /** @type {Record<string, () => unknown>} */
  const handlers = {
    accept: () => decideItem(createLabelChoice(item?.suggested)),
    keep: () => decideItem(item && getKeepingChoice(item)),
    other: async () => decideItem(await pickLabelChoice()),
    drop: () => decideItem(DROP),
    similar() {
      getDialog("zoom").close();
      openMatches("similar", String(zoomedRow));
    },
  };
  // The second click of a double-click on an image can land on a button.
  for (const [name, handler] of Object.entries(handlers)) getButton(`zoom-${name}`).onclick = (event) => isRepeatedClick(event) || handler();
}
