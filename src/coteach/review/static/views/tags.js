// The tags of the single view's image, and the question that a grid of one tag asks.

/** @import { ImageItem, TagEntry } from "../state/types.js" */

import { proposeTag } from "../actions/tags.js";
import { isGrid, listImageItems } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createElement, getElement, releaseFocus } from "../utils/dom.js";
import { renderName } from "./names.js";
import { pickOption } from "./picker.js";

/**
 * @param {ImageItem} item
 * @param {TagEntry} tag
 */
function renderTag(item, { name, is_present, is_proposed, probability }) {
  const checkbox = createElement("input", { type: "checkbox", checked: is_proposed, value: name });
  checkbox.onchange = () => proposeTag(item, name, checkbox.checked);
  checkbox.onclick = (event) => void (event.detail && releaseFocus());
  const details = [is_present && "given", probability !== null && `${Math.round(100 * probability)}% likely`];
  return createElement("label", { className: is_present ? "is-given" : "" }, checkbox, renderName(name), createElement("small", {}, details.filter(Boolean).join(", ")));
}

/** @param {ImageItem} item */
export function renderTags(item) {
  const legend = createElement("legend", {}, "Tick what the image shows. A decision settles these tags, and no others.");
  return createElement("fieldset", { id: "tags" }, legend, ...(item.tags ?? []).map((tag) => renderTag(item, tag)));
}

/** @param {ImageItem} item */
export async function addTag(item) {
  const options = (state.overview.tags ?? []).map((name) => ({ text: name, parts: [renderName(name)], value: name }));
  const name = await pickOption("Add a tag", options);
  if (!name || item !== listImageItems()[0]) return;
  proposeTag(item, name, true);
  getElement("tags").replaceWith(renderTags(item));
}

function drawQuestion() {
  const [item] = state.location.view === "queue" && isGrid() ? listImageItems() : [];
  getElement("tag-question").hidden = !item?.tag;
  if (!item?.tag) return;
  getElement("tag-question").replaceChildren(item.label === item.tag ? "These probably do not show: " : "These probably also show: ", renderName(item.tag));
}

// It must precede `mountQueue`, so that the grid is fitted to the space that the question leaves.
export const mountTags = () => subscribe(["screen", "history", "work", "find"], drawQuestion);
