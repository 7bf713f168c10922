// A searchable list of options in a modal dialog.

/** @import { Child } from "../utils/dom.js" */

import { addClass } from "../actions/decisions.js";
import { createLabelChoice } from "../state/choices.js";
import { state } from "../state/store.js";
import { createElement, getDialog, getElement, getInput, isComposing, isRepeatedClick } from "../utils/dom.js";
import { searchEntries } from "../utils/text.js";
import { renderName } from "./names.js";
import { askForName } from "./question.js";

/**
 * Resolves to the `value` of the selected option, or to undefined if the dialog is dismissed.
 * @template Value
 * @param {string} title
 * @param {{text: string, parts: Child[], value: Value}[]} options Searched by `text`, and shown as `parts`.
 * @param {(name: string) => Value} [fromNewClass] If given, the user can also add a class.
 * @returns {Promise<Value | undefined>}
 */
export function pickOption(title, options, fromNewClass) {
  const [dialog, search, list] = [getDialog("picker"), getInput("picker-search"), getElement("matches")];
  /** @type {PromiseWithResolvers<Value | undefined>} */
  const { promise, resolve } = Promise.withResolvers();
  let matches = options;
  let currentIndex = 0;

  /** @param {Value} [value] */
  function closePicker(value) {
    dialog.close();
    resolve(value);
  }

  /** @param {number} index */
  function highlightOption(index) {
    list.children[currentIndex]?.setAttribute("aria-selected", "false");
    currentIndex = Math.max(0, Math.min(matches.length - 1, index));
    list.children[currentIndex]?.setAttribute("aria-selected", "true");
    list.children[currentIndex]?.scrollIntoView({ block: "nearest" });
    search.setAttribute("aria-activedescendant", list.children[currentIndex]?.id ?? "");
  }

  function drawMatches() {
    matches = searchEntries(options, search.value, (option) => option.text);
    const nodes = matches.map(({ parts, value }, index) =>
      createElement("div", { id: `match-${index}`, role: "option", onclick: () => closePicker(value) }, ...parts),
    );
    list.replaceChildren(...nodes);
    getElement("no-match").hidden = matches.length > 0;
    highlightOption(0);
  }

  search.oninput = drawMatches;
  search.onkeydown = (event) => {
    const offset = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10 }[event.key];
    if (isComposing(event)) return;
    if (offset) highlightOption(currentIndex + offset);
    else if (event.key === "Enter" && matches.length && !event.repeat) closePicker(matches[currentIndex].value);
    else return;
    event.preventDefault();
  };
  getElement("picker-cancel").onclick = () => closePicker();
  getElement("picker-new").hidden = !fromNewClass;
  getElement("picker-new").onclick = async () => {
    dialog.close();
    let name = "";
    /** @param {string} text */
    async function submitName(text) {
      name = await addClass(text);
      return state.error;
    }
    await askForName({ title: "A new class", confirm: "Add it", note: "It joins the next training." }, search.value, submitName);
    resolve(name ? fromNewClass?.(name) : undefined);
  };
  dialog.oncancel = () => resolve(undefined);
  // The second click of a double-click on the opening button hits the backdrop.
  dialog.onclick = (event) => {
    if (event.target === dialog && !isRepeatedClick(event)) closePicker();
  };
  getElement("picker-title").textContent = title;
  search.value = "";
  dialog.showModal();
  drawMatches();
  return promise;
}

export const listClassOptions = (names = state.overview.classes) =>
  names.map((name) => ({ text: name, parts: [renderName(name)], value: name }));

export const pickLabelChoice = async () => createLabelChoice(await pickOption("Choose a class", listClassOptions(), (name) => name));
