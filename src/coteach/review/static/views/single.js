// One image, beside typical examples of its label and of the suggestion.

/** @import { ImageItem } from "../state/types.js" */

import { openMatches } from "../actions/navigation.js";
import { getImageUrl, listImageItems } from "../state/selectors.js";
import { state } from "../state/store.js";
import { createButton, createElement, getElement } from "../utils/dom.js";
import { waitForPaint } from "../utils/timing.js";
import { watchImages } from "./exposure.js";
import { createZoomableImage } from "./images.js";
import { renderFileName, renderName } from "./names.js";
import { renderMember } from "./set.js";
import { renderTags } from "./tags.js";

const MAX_TWIN_COUNT = 3;
const preloadedUrls = new Set();

/**
 * @param {string} title
 * @param {string} className
 * @param {string | null} label
 * @param {number[]} rows
 */
function renderExamples(title, className, label, rows = []) {
  const heading = createElement("h2", { className }, createElement("small", {}, title), renderName(label));
  const images = rows.map((row) => createZoomableImage(row, null, `A typical ${label}`));
  return createElement("div", {}, heading, createElement("div", { className: "examples" }, ...images));
}

/** @param {ImageItem} item */
function renderNotes(item) {
  const notes = [
    typeof item.p_wrong === "number" && `${Math.round(100 * item.p_wrong)}% likely that the label is wrong.`,
    item.suggested && !item.tags && typeof item.confidence === "number" && `${Math.round(100 * item.confidence)}% likely that the suggestion is right.`,
    item.outlier && "It looks like no class at all.",
    item.votes && `Votes: ${item.votes}.`,
    item.earlier_decision && `Its file has changed since this decision: ${item.earlier_decision}.`,
    item.split !== "train" && `It is in the ${item.split} split.`,
    item.leak && "A near-duplicate is in another split, or in the reference run.",
    item.conflict && "Its near-duplicates were not all labelled alike.",
    state.overview.is_sampling && "A random image. Is its label right?",
  ];
  const isChanged = item.is_dropped || item.label !== item.given;
  const change = [item.is_dropped ? "Dropped" : "Corrected", " earlier; the data has ", renderName(item.given), ". "];
  return createElement("p", {}, ...(isChanged ? change : []), notes.filter(Boolean).join(" "));
}

export function drawSingle() {
  const [item, ...upcoming] = listImageItems();
  const [subject, evidence] = ["subject", "evidence"].map(getElement);
  const caption = createElement("figcaption", { id: "name" }, renderFileName(item.image));
  subject.replaceChildren(createZoomableImage(item.row, "large", "The image to decide on"), caption);
  const subjectLoaded = watchImages(subject);
  if (item.twins?.length) subject.append(createElement("div", { id: "twins" }, ...item.twins.slice(0, MAX_TWIN_COUNT).map((twin) => renderMember(twin, "small"))));
  const label = item.is_dropped ? "dropped" : item.label;
  /** @type {HTMLElement[]} */
  const parts = [item.tags ? renderTags(item) : renderExamples("Labelled as, with typical examples", item.suggested ? "given" : "", label, item.label_examples)];
  if (item.suggested && !item.tags) parts.push(renderExamples("Suggested, with typical examples", "suggested", item.suggested, item.suggested_examples));
  parts.push(renderNotes(item));
  if (!state.overview.is_sampling) parts.push(createButton("Find similar images", () => openMatches("similar", String(item.row)), { id: "similar" }));
  evidence.replaceChildren(...parts);
  evidence.scrollTop = 0;
  // The server renders one image per core at a time, so the examples are requested after the subject.
  const examples = [...evidence.querySelectorAll("img")].filter((image) => image.dataset.row);
  subjectLoaded.then(waitForPaint).then(() => {
    for (const image of examples) image.src = getImageUrl(Number(image.dataset.row), "small");
    upcoming.forEach(preloadImages);
  });
}

/** @param {ImageItem} item */
function preloadImages({ row, label_examples = [], suggested_examples = [] }) {
  const exampleUrls = [...label_examples, ...suggested_examples].map((example) => getImageUrl(example, "small"));
  for (const url of [getImageUrl(row, "large"), ...exampleUrls]) {
    if (!preloadedUrls.has(url)) new Image().src = url;
    preloadedUrls.add(url);
  }
}
