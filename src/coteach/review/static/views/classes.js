// Lists the classes and the audit's findings on them, with buttons to browse, rename and merge.

/** @import { ClassEntry, ClassFault } from "../state/types.js" */

import { saveClassChange } from "../actions/decisions.js";
import { openQueue } from "../actions/navigation.js";
import { isBusy } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getInput, isRepeatedClick } from "../utils/dom.js";
import { formatCount, formatNumber, searchEntries } from "../utils/text.js";
import { createZoomableImage } from "./images.js";
import { renderName } from "./names.js";
import { listClassOptions, pickOption } from "./picker.js";
import { askForName, askQuestion } from "./question.js";
import { showSection } from "./sections.js";

const search = getInput("class-search");

/** @param {string} name */
function renameClass(name) {
  const note = "Another class's name merges the two. Their labels will still be checked.";
  return askForName({ title: "Rename the class", confirm: "Rename", note }, name, (newName) => saveClassChange("rename", name, newName));
}

/** @param {string} name */
async function mergeClass(name) {
  const other = await pickOption("Merge into", listClassOptions(state.overview.classes.filter((c) => c !== name)));
  if (other) saveClassChange("rename", name, other);
}

/**
 * Shows two classes side by side, and merges them under the name that the user chooses.
 * @param {ClassFault} fault
 */
async function compareClasses({ label, other, sides }) {
  const names = [label, other];
  const radios = names.map((name) => createElement("input", { type: "radio", name: "surviving", checked: name === other }));
  const columns = names.map((name, index) =>
    createElement(
      "div",
      {},
      createElement("h3", {}, renderName(name)),
      createElement("div", { className: "examples" }, ...sides[index].map((row) => createZoomableImage(row, "small", `Labelled ${name}`))),
      createElement("label", {}, radios[index], " Keep this name"),
    ),
  );
  const body = [createElement("div", { className: "sides" }, ...columns)];
  if (!(await askQuestion({ title: "Are these one class?", body, confirm: "Merge them" }))) return;
  const [merged, surviving] = radios[0].checked ? [other, label] : names;
  saveClassChange("rename", merged, surviving);
}

/** @param {ClassFault} fault */
function renderFault(fault) {
  const { kind, label, other, count, rows } = fault;
  const isSame = kind === "same";
  const sentence = isSame
    ? ["The model cannot tell ", renderName(label), " from ", renderName(other), ` (${formatCount(count, "image")}). Are they one class?`]
    : [`${formatCount(count, "image")} labelled `, renderName(label), " look like ", renderName(other), "."];
  const images = rows.map((row) => createZoomableImage(row, "small", "One of these images"));
  /** @param {MouseEvent} event */
  const moveBlock = (event) => {
    if (!isRepeatedClick(event) && !isBusy()) saveClassChange("move-block", label, other);
  };
  const showImages = () => (isSame ? compareClasses(fault) : openQueue("suspects", { mode: "grid", label, suggested: other }));
  return createElement(
    "li",
    {},
    createElement("div", {}, createElement("b", {}, ...sentence), createElement("div", { className: "samples" }, ...images)),
    createButton("Look at them", showImages),
    isSame ? createButton("Merge them…", showImages) : createButton(`Relabel all ${formatNumber(count)}`, moveBlock, { className: "primary" }),
  );
}

/** @param {ClassEntry} entry */
function renderClass({ name, images, suspects }) {
  const counts = createElement("small", {}, `${formatCount(images, "image")} · ${formatCount(suspects, "suspect")}`);
  return createElement(
    "li",
    {},
    createElement("div", {}, createElement("b", {}, renderName(name)), counts),
    createButton("Browse", () => openQueue("typical", { mode: "grid", label: name })),
    createButton("Rename…", () => renameClass(name)),
    createButton("Merge…", () => mergeClass(name)),
  );
}

function drawClassEntries() {
  const matches = searchEntries(state.classList.classes, search.value, ({ name }) => name);
  getElement("class-entries").replaceChildren(...matches.map(renderClass));
}

function drawClasses() {
  showSection("classes");
  getElement("faults").replaceChildren(...state.classList.faults.map(renderFault));
  drawClassEntries();
}

export function mountClasses() {
  subscribe(["classes"], drawClasses);
  search.oninput = drawClassEntries;
}
