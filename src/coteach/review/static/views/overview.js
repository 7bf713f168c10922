// The first screen: a card for each kind of work.

/** @import { WorkCard } from "../state/types.js" */

import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement } from "../utils/dom.js";
import { formatCount, formatNumber } from "../utils/text.js";
import { renderName } from "./names.js";
import { showSection } from "./sections.js";
import { getWorkTitle, openWork, renderNextStep } from "./work.js";

/** @type {Record<string, string>} */
const DESCRIPTIONS = {
  classes: "Classes that may be one, and blocks of images under a wrong label.",
  leaks: "Copies in two splits, which flatter the measured accuracy.",
  conflicts: "Almost the same image, under different labels.",
  pairs: "The suspects again, one kind of mistake at a time.",
  suspects: "Images whose label is probably wrong.",
  outliers: "Images unlike the rest, such as blank shots.",
  votes: "Images that were labelled in different ways.",
  changed: "Images that were saved again after you decided them.",
  unlabelled: "Those that would teach the model most come first.",
  skipped: "Images that you have put off.",
};

/** @param {WorkCard} card */
function renderCard(card) {
  const { kind, open, total } = card;
  const counts = total ? `${formatNumber(open)} open · ${formatNumber(total - open)} done` : "None";
  const unusedCount = kind === "skipped" ? state.work.unused_count : 0;
  const note = unusedCount ? ` The run left out ${formatCount(unusedCount, "file")}; skipped.csv says why.` : "";
  const parts = [createElement("b", {}, getWorkTitle(kind)), createElement("span", {}, counts), createElement("small", {}, DESCRIPTIONS[kind] + note)];
  const node = open ? createButton("", () => openWork(card)) : createElement("div");
  node.append(...parts);
  return createElement("li", { id: `work-${kind}` }, node);
}

function drawOverview() {
  showSection("overview");
  getElement("cards").replaceChildren(...state.work.cards.map(renderCard));
  const swaps = Object.entries(state.work.name_matches).map(([label, other]) =>
    createElement("p", {}, "The images labelled ", renderName(label), " match the name ", renderName(other), " better. If the names are swapped, rename the classes."),
  );
  getElement("next-step").replaceChildren(...swaps, ...renderNextStep());
}

export const mountOverview = () => subscribe(["work"], drawOverview);
