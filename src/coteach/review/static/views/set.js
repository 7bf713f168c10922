// Near-duplicates side by side. One decision applies to all that are shown.

/** @import { ImageItem, SetItem } from "../state/types.js" */

import { createLabelChoice } from "../state/choices.js";
import { isSet } from "../state/selectors.js";
import { state } from "../state/store.js";
import { createButton, createElement, getElement } from "../utils/dom.js";
import { formatCount } from "../utils/text.js";
import { decideCurrentItem } from "./deciding.js";
import { watchImages } from "./exposure.js";
import { createZoomableImage } from "./images.js";
import { fitTiles } from "./layout.js";
import { renderFileName, renderShortName } from "./names.js";

const CAPTION_LINE_COUNT = 4;
const MAX_LARGE_IMAGE_COUNT = 6;

/**
 * @param {ImageItem} member
 * @param {string} size
 * @param {Node[]} controls
 */
export function renderMember(member, size, ...controls) {
  const label = member.is_dropped ? "dropped" : renderShortName(member.label);
  const caption = createElement(
    "figcaption",
    {},
    createElement("span", { className: "line" }, createElement("b", { className: "split" }, member.split), label),
    renderFileName(member.image),
  );
  return createElement("figure", { className: "member" }, createZoomableImage(member.row, size, member.image), caption, ...controls);
}

/**
 * @param {SetItem} set
 * @param {number} shownCount
 */
function describeSet({ size }, shownCount) {
  const scope = shownCount < size ? ` The decision covers the ${shownCount} shown.` : "";
  if (state.location.queue === "conflicts") return `${formatCount(size, "near-duplicate")} with different labels.${scope}`;
  if (size === 1) return "It shares a group with training images, or the reference run has it; duplicates.csv says which.";
  return `${formatCount(size, "near-duplicate")} in different splits, which inflates the measured accuracy.${scope}`;
}

export function drawSet(isResize = false) {
  const [set, container] = [state.screen.items.find(isSet), getElement("members")];
  if (!set) return;
  const shownCount = fitTiles(container, set.members.length, CAPTION_LINE_COUNT);
  if (isResize && shownCount === container.children.length) return;
  const hasConflict = new Set(set.members.map((member) => member.label)).size > 1;
  const figures = set.members.slice(0, shownCount).map((member) => {
    const choice = createLabelChoice(member.label);
    const button = createButton("Use this label", (event) => decideCurrentItem(() => choice, event), { disabled: !choice });
    return renderMember(member, shownCount > MAX_LARGE_IMAGE_COUNT ? "small" : "large", ...(hasConflict ? [button] : []));
  });
  container.replaceChildren(...figures);
  getElement("set-summary").textContent = describeSet(set, shownCount);
  watchImages(container);
}
