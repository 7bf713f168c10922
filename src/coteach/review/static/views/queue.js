// Shows the queue's screen as a single image, a grid, a set of duplicates, or the end of the queue.

import { clearSkipped, navigate } from "../actions/navigation.js";
import { startRetraining } from "../actions/retraining.js";
import { isGrid, isSetQueue } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getMain, releaseFocus } from "../utils/dom.js";
import { formatCount } from "../utils/text.js";
import { resetExposure, watchImages } from "./exposure.js";
import { drawGrid } from "./grid.js";
import { showSection } from "./sections.js";
import { drawSet } from "./set.js";
import { drawSingle } from "./single.js";

function drawQueueEnd() {
  const { result, total, skipped } = state.screen;
  const { is_sampling, retrain_obstacle } = state.overview;
  const lines = [];
  const buttons = [];
  let title = total ? "All done here" : "Nothing to review here";
  if (result) {
    title = "Spot check complete";
    lines.push(`True accuracy: ${result.accuracy}, for the audit's held-out predictions`, `Wrong labels: ${result.noise_rate}`);
  } else if (skipped) {
    title = "The end of the queue";
    buttons.push(createButton(`Go back to the ${formatCount(skipped, "skipped image")}`, clearSkipped));
  } else if (state.location.queue === "suspects") {
    lines.push("Each of the other labels is less than 20% likely to be wrong.");
    buttons.push(createButton("Go on with those", () => navigate({ queue: "all" })));
  }
  if (!is_sampling && !retrain_obstacle) buttons.push(createButton("Retrain on the decisions", startRetraining, { className: "primary" }));
  const paragraphs = lines.map((line) => createElement("p", {}, line));
  getElement("done").replaceChildren(createElement("h2", {}, title), ...paragraphs, ...buttons);
  watchImages(getElement("done"));
}

function drawScreen() {
  const section = !state.screen.items.length ? "done" : isSetQueue() ? "set" : isGrid() ? "grid" : "single";
  showSection(section);
  ({ done: drawQueueEnd, set: drawSet, grid: drawGrid, single: drawSingle })[section]();
}

function handleResize() {
  if (!getElement("grid").hidden) drawGrid(true);
  if (!getElement("set").hidden) drawSet(true);
}

export function mountQueue() {
  subscribe(["screen-requested"], resetExposure);
  subscribe(["screen"], drawScreen);
  subscribe(["data-relocated"], releaseFocus);
  new ResizeObserver(handleResize).observe(getMain());
}
