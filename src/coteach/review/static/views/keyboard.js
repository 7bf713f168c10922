// Keyboard shortcuts. They are inactive while a field, a menu or a dialog has the focus.

import { moveCursor } from "../actions/grid.js";
import { openMatches } from "../actions/navigation.js";
import { getCurrentItem, isGrid } from "../state/selectors.js";
import { state } from "../state/store.js";
import { getButton, getLetter, isComposing, releaseFocus } from "../utils/dom.js";
import { activateButton } from "./footer.js";
import { getArrowOffset } from "./grid.js";
import { openZoom } from "./zoom.js";

/** @type {Record<string, string>} */
const BUTTON_IDS = { a: "accept", k: "keep", c: "other", d: "drop", e: "every", s: "skip", u: "undo", r: "redo" };

/**
 * @param {Event} event
 * @param {string} selector
 */
const isTargetInside = ({ target }, selector) => target instanceof Element && target.closest(selector) !== null;

/** @param {KeyboardEvent} event */
function findCommand(event) {
  const letter = getLetter(event);
  if (event.ctrlKey || event.metaKey) return letter === "z" && (() => activateButton(event.shiftKey ? "redo" : "undo"));
  if (BUTTON_IDS[letter]) return () => activateButton(BUTTON_IDS[letter]);
  if (state.location.view !== "queue") return null;
  if (letter === "g") return () => getButton("mode").click();
  const row = getCurrentItem()?.row;
  if (letter === "z") return row !== undefined && (() => openZoom(row));
  if (letter === "f") return row !== undefined && !state.overview.is_sampling && (() => openMatches("similar", String(row)));
  return isGrid() && event.key === "Enter" && !isTargetInside(event, "button:not(.mark)") && (() => activateButton("save"));
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  const isCaptured = isTargetInside(event, "input, select, dialog") || document.querySelector("dialog[open]");
  if (isCaptured || isComposing(event) || event.altKey) return;
  const offset = !event.metaKey && getArrowOffset(event.key);
  const command = offset ? () => moveCursor(state.cursor + offset) : findCommand(event);
  // Auto-repeat must not decide successive images, whether by a shortcut or on a focused button.
  const isRepeat = event.repeat && !offset;
  if (command || (isRepeat && event.key === "Enter")) event.preventDefault();
  if (command && !isRepeat) command();
}

/**
 * A clicked button must lose the focus, or the next Enter would activate it again.
 * @param {MouseEvent} event
 */
function handleClick(event) {
  if (event.detail && isTargetInside(event, ":is(header, footer) button")) releaseFocus();
}

export function mountKeyboard() {
  document.addEventListener("keydown", handleKey);
  document.addEventListener("click", handleClick, true);
}
