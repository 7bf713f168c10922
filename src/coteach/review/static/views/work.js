// The kinds of work, and the step that follows the current one.

/** @import { WorkCard } from "../state/types.js" */

import { navigate, openQueue } from "../actions/navigation.js";
import { startRetraining } from "../actions/retraining.js";
import { state } from "../state/store.js";
import { createButton, createElement } from "../utils/dom.js";
import { formatNumber } from "../utils/text.js";
import { renderShortName } from "./names.js";

/** @type {Record<string, string>} */
export const TITLES = {
  classes: "Findings on classes",
  leaks: "Leaks into val or test",
  conflicts: "Conflicting duplicates",
  pairs: "Confused pairs",
  suspects: "Suspect labels",
  outliers: "Images of no class",
  votes: "Votes that disagree",
  changed: "Changed since their decision",
  unlabelled: "Unlabelled",
  skipped: "Skipped",
  all: "All, likeliest wrong first",
  typical: "A class, typical first",
  atypical: "A class, typical last",
  similar: "Similar images",
  search: "Search results",
  selection: "Selected on the map",
  "spot-check": "Spot check",
};

/** @param {string} kind */
export const getWorkTitle = (kind) => (state.overview.tags && kind === "pairs" ? "One tag at a time" : TITLES[kind]);

/** @param {[label: string, suggested: string, open: number]} pair */
const openPair = ([label, suggested]) => openQueue("suspects", { label, suggested, mode: "grid" });

/** @param {WorkCard} card */
export function openWork({ kind }) {
  if (kind === "classes") navigate({ view: "classes", search: "" });
  else if (kind === "pairs") openPair(state.work.pairs[0]);
  else openQueue(kind);
}

/** Returns the way on from the current location: to the next open work, or else to Retrain and `relabel`. */
export function renderNextStep() {
  const { view, queue, label, suggested } = state.location;
  const isInQueue = view === "queue";
  const pair = isInQueue && suggested && state.work.pairs.find((other) => other[0] !== label || other[1] !== suggested);
  if (pair) {
    const caption = createElement("span", {}, "Next pair: ", renderShortName(pair[0]), " → ", renderShortName(pair[1]), ` (${formatNumber(pair[2])})`);
    return [createButton(caption, () => openPair(pair), { className: "primary" })];
  }
  // What is open in a queue that has just ended has been skipped.
  const ended = isInQueue && !label && !suggested ? [queue, queue === "suspects" && "pairs"] : [];
  const card = state.work.cards.find(({ kind, open }) => open && !ended.includes(kind));
  if (card) return [createButton(`Next: ${getWorkTitle(card.kind)} (${formatNumber(card.open)})`, () => openWork(card), { className: "primary" })];
  const command = createElement("p", {}, "To write the cleaned data: ", createElement("code", {}, state.work.relabel_command));
  return [...(state.overview.retrain_obstacle ? [] : [createButton("Retrain on the decisions", startRetraining, { className: "primary" })]), command];
}
