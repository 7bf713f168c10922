// Shows the queue's screen as a single image, a grid, a set of duplicates, or the end of the queue.

import { clearSkipped, navigate } from "../actions/navigation.js";
import { isBrowsing, isGrid, isSetQueue } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, getElement, getMain, releaseFocus } from "../utils/dom.js";
import { formatCount } from "../utils/text.js";
import { resetExposure, watchImages } from "./exposure.js";
import { drawGrid } from "./grid.js";
import { showSection } from "./sections.js";
import { drawSet } from "./set.js";
import { drawSingle } from "./single.js";
import { renderNextStep } from "./work.js";

function drawQueueEnd() {
  const { result, total, skipped } = state.screen;
  const { queue, label, suggested } = state.location;
  const lines = [];
  const buttons = state.overview.is_sampling ? [] : renderNextStep();
  let title = total ? `This ${suggested ? "pair" : label ? "class" : "queue"} is done` : "Nothing to review here";
  if (result) {
    title = "Spot check complete";
    lines.push(`True accuracy: ${result.accuracy}, on images that a model has not trained on`, `Wrong labels: ${result.noise_rate}`);
  } else if (skipped) {
    title = "The end of the queue";
    buttons.push(createButton(isBrowsing() ? "Start again" : `Go back to the ${formatCount(skipped, "skipped image")}`, clearSkipped));
  } else if (queue === "suspects" && !label) {
    buttons.push(createButton("Go on with less likely mistakes", () => navigate({ queue: "all" })));
  }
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
