// Lists the classes and the audit's findings on them, with buttons to browse, rename and merge.

/** @import { ClassEntry, ClassFault } from "../state/types.js" */

import { saveClassChange } from "../actions/decisions.js";
import { navigate } from "../actions/navigation.js";
import { isBusy } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getInput, isRepeatedClick } from "../utils/dom.js";
import { formatCount, formatNumber, searchEntries } from "../utils/text.js";
import { createZoomableImage } from "./images.js";
import { renderName } from "./names.js";
import { listClassOptions, pickOption } from "./picker.js";
import { askQuestion } from "./question.js";
import { showSection } from "./sections.js";

const search = getInput("class-search");

/** @param {string} name */
async function renameClass(name) {
  const input = createElement("input", { type: "text", value: name, required: true, dir: "auto", ariaLabel: "The new name" });
  const note = createElement("p", {}, "Another class's name merges the two. The audit goes on checking these labels.");
  if (await askQuestion({ title: "Rename the class", body: [input, note], confirm: "Rename" })) saveClassChange("rename", name, input.value);
}

/** @param {string} name */
async function mergeClass(name) {
  const other = await pickOption("Merge into", listClassOptions(state.overview.classes.filter((c) => c !== name)));
  if (other) saveClassChange("rename", name, other);
}

/** @param {ClassFault} fault */
function renderFault({ kind, label, other, count, rows }) {
  const isSame = kind === "same";
  const sentence = isSame
    ? ["The features cannot tell ", renderName(label), " from ", renderName(other), ` (${formatCount(count, "image")}). Are they one class?`]
    : [`${formatCount(count, "image")} labelled `, renderName(label), " look like ", renderName(other), "."];
  const images = rows.map((row) => createZoomableImage(row, "small", "One of these images"));
  /** @param {MouseEvent} event */
  const fixFault = (event) => {
    if (!isRepeatedClick(event) && !isBusy()) saveClassChange(isSame ? "rename" : "move-block", label, other);
  };
  const showImages = () => navigate({ view: "queue", mode: "grid", label, ...(isSame ? { queue: "typical" } : { queue: "suspects", suggested: other }) });
  return createElement(
    "li",
    {},
    createElement("div", {}, createElement("b", {}, ...sentence), createElement("div", { className: "samples" }, ...images)),
    createButton("Look at them", showImages),
    createButton(isSame ? "Merge them" : `Relabel all ${formatNumber(count)}`, fixFault, { className: isSame ? "" : "primary" }),
  );
}

/** @param {ClassEntry} entry */
function renderClass({ name, images, suspects }) {
  const counts = createElement("small", {}, `${formatCount(images, "image")} · ${formatCount(suspects, "suspect")}`);
  return createElement(
    "li",
    {},
    createElement("div", {}, createElement("b", {}, renderName(name)), counts),
    createButton("Browse", () => navigate({ view: "queue", queue: "typical", mode: "grid", label: name })),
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
