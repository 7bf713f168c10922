// Search by words, and the map with its legend.

import { openMatches, openQueue } from "../actions/navigation.js";
import { state, subscribe } from "../state/store.js";
import { createButton, createElement, findElement, getElement, getInput } from "../utils/dom.js";
import { formatCount, formatNumber } from "../utils/text.js";
import { drawMap, mountMap } from "./map.js";
import { renderShortName } from "./names.js";
import { showSection } from "./sections.js";

const MAX_LEGEND_LENGTH = 50;
const colouring = findElement("#colouring", HTMLSelectElement);

function drawMapAndLegend() {
  if (!state.map) return;
  const { labels, classes, image_count: imageCount, sampled_count: sampledCount } = state.map;
  const isByLabel = colouring.value === "label";
  const sizes = Map.groupBy(labels.filter((label) => label >= 0), (label) => label);
  const largest = [...sizes].sort((a, b) => b[1].length - a[1].length).slice(0, MAX_LEGEND_LENGTH);
  const entries = largest.map(([index]) => {
    const [label, colour] = classes[index];
    const button = createButton(renderShortName(label), () => openQueue("typical", { label, mode: "grid" }));
    button.style.setProperty("--colour", colour);
    return button;
  });
  getElement("legend").replaceChildren(...(isByLabel ? entries : [createElement("p", {}, "The redder a dot, the likelier its label is wrong.")]));
  const scope = sampledCount < imageCount ? `A sample of ${formatNumber(sampledCount)} images.` : `${formatCount(labels.length, "image")}.`;
  getElement("map-note").textContent = `${scope} Draw around some to see them. Scroll to zoom, and drag with Shift to pan.`;
  drawMap(isByLabel);
}

export function mountFind() {
  subscribe(["find"], () => showSection("find"));
  subscribe(["map"], drawMapAndLegend);
  subscribe(["search-note"], () => (getElement("search-note").textContent = state.searchNote));
  colouring.onchange = drawMapAndLegend;
  getElement("search-form").onsubmit = (event) => {
    event.preventDefault();
    openMatches("search", getInput("search-text").value.trim());
  };
  mountMap();
}
