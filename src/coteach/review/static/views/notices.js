// The busy flag, the error, the spot check's notice, and the footer's message.

/** @import { MessagePart } from "../state/types.js" */

import { undoStep } from "../actions/undo.js";
import { isBusy } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getMain, showText } from "../utils/dom.js";
import { createImage } from "./images.js";
import { renderChoice, renderName } from "./names.js";

const MAX_THUMBNAIL_COUNT = 6;

/** @param {MessagePart} part */
function renderMessagePart(part) {
  if (typeof part === "string") return part;
  if ("savedRows" in part) {
    const images = part.savedRows.slice(0, MAX_THUMBNAIL_COUNT).map((row) => createImage(row, state.location.mode === "grid" ? "small" : "large"));
    return images.length ? createElement("span", { id: "saved" }, ...images, createButton("Undo", undoStep)) : "";
  }
  return "choice" in part ? renderChoice(part.choice) : renderName(part.className);
}

export function mountNotices() {
  subscribe(["tasks"], () => (getMain().ariaBusy = String(isBusy())));
  subscribe(["error"], () => showText("error", state.error));
  subscribe(["overview"], () => showText("notice", state.overview.spot_check_notice ?? ""));
  subscribe(["message"], () => getElement("message").replaceChildren(...state.message.map(renderMessagePart)));
}
