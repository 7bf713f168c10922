// Renders names in `<bdi>`, so that a right-to-left one does not reorder the surrounding text.

/** @import { Choice } from "../state/types.js" */

import { state } from "../state/store.js";
import { createElement } from "../utils/dom.js";

/** @param {string | null} name */
export const renderName = (name) => createElement("bdi", {}, name || "no label");

/** @param {string | null} name */
export const renderShortName = (name) =>
  createElement("bdi", { className: "short", title: name ?? "" }, name ? (state.shortNames.get(name) ?? name) : "no label");

/**
 * The style sheet truncates the start of a file name, because names differ at their end.
 * @param {string} name
 */
export const renderFileName = (name) => createElement("span", { className: "file", title: name }, createElement("bdi", { dir: "ltr" }, name));

/** @param {Choice | null} choice */
export function renderChoice(choice, renderLabel = renderShortName) {
  if (choice?.action === "label") return renderLabel(choice.label);
  return choice?.action === "drop" ? "dropped" : "undecided";
}
