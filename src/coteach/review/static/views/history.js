// Lists every decision, newest first, with buttons to change it.

/** @import { Choice, HistoryEntry } from "../state/types.js" */

import { changeDecision } from "../actions/decisions.js";
import { loadMoreHistory } from "../actions/loading.js";
import { navigate } from "../actions/navigation.js";
import { DROP, WITHDRAW } from "../state/choices.js";
import { isBusy } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getInput, isRepeatedClick } from "../utils/dom.js";
import { formatCount } from "../utils/text.js";
import { createZoomableImage } from "./images.js";
import { renderChoice, renderFileName, renderName } from "./names.js";
import { pickLabelChoice } from "./picker.js";
import { showSection } from "./sections.js";

const search = getInput("history-search");

/** @param {HistoryEntry} entry */
function renderEntry(entry) {
  const { image, row, renamed_class, tag } = entry;
  /**
   * A change reorders the list, so the second click of a double-click would hit another entry.
   * @type {(choice: Choice) => (event: MouseEvent) => void}
   */
  const createHandler = (choice) => (event) => {
    if (!isRepeatedClick(event) && !isBusy()) changeDecision(entry, choice);
  };
  const changeLabel = () => pickLabelChoice().then((choice) => choice && changeDecision(entry, choice));
  const buttons = renamed_class || state.overview.tags
    ? []
    : [createButton("Change…", changeLabel), createButton("Drop", createHandler(DROP), { disabled: entry.action === "drop" })];
  if (tag) buttons.push(createButton("Reverse", createHandler({ action: "label", label: entry.label === tag ? `no ${tag}` : tag })));
  buttons.push(createButton("Withdraw", createHandler(WITHDRAW)));
  const isKept = entry.action === "label" && entry.label === entry.given;
  const verdict = isKept ? [renderName(entry.given), ", kept"] : [renderName(entry.given), " → ", renderChoice(entry, renderName)];
  const details = [entry.time && new Date(entry.time).toLocaleString(), entry.source === "spot-check" && "spot check", row === null && "not in this data"];
  const text = createElement(
    "div",
    {},
    createElement("b", {}, ...verdict),
    renamed_class ? createElement("span", {}, "The whole class") : renderFileName(image),
    createElement("small", {}, details.filter(Boolean).join(" · ")),
  );
  return createElement("li", {}, row === null ? "" : createZoomableImage(row, "small", image), text, ...buttons);
}

function drawHistory() {
  const { entries, total } = state.history;
  showSection("history");
  if (document.activeElement !== search) search.value = state.location.search;
  getElement("history-count").textContent = formatCount(total, "decision");
  getElement("history-entries").replaceChildren(...entries.map(renderEntry));
  getElement("history-more").hidden = total <= entries.length;
}

export function mountHistory() {
  subscribe(["history"], drawHistory);
  search.oninput = () => navigate(() => ({ search: search.value }), false);
  getElement("history-more").onclick = loadMoreHistory;
}
