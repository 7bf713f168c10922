// The tabs, the queue menu and the filters.

import { navigate, toggleMode } from "../actions/navigation.js";
import { isBrowsing, isGrid, isSetQueue, listQueues } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { findElement, getButton, getElement, releaseFocus } from "../utils/dom.js";
import { formatNumber } from "../utils/text.js";
import { renderName, renderShortName } from "./names.js";
import { listClassOptions, pickOption } from "./picker.js";

/** @type {Record<string, string>} */
const QUEUE_TITLES = {
  suspects: "Suspect labels",
  outliers: "Images of no class",
  conflicts: "Conflicting duplicates",
  leaks: "Leaks into val or test",
  votes: "Votes that disagree",
  unlabelled: "Unlabelled",
  changed: "Changed since their decision",
  all: "All, likeliest wrong first",
  typical: "A class, typical first",
  atypical: "A class, typical last",
  "spot-check": "Spot check",
};
const tabs = findElement("nav", HTMLElement).querySelectorAll("button");
const menu = findElement("#queue", HTMLSelectElement);

function drawHeader() {
  const { name, queues, pairs, is_sampling } = state.overview;
  const { view, queue, label, suggested } = state.location;
  document.title = getElement("title").textContent = `${is_sampling ? "Spot check" : "Review"}: ${name}`;
  for (const tab of tabs) {
    tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    tab.hidden = is_sampling && tab.dataset.view === "classes";
  }
  const options = listQueues().map((key) => new Option(QUEUE_TITLES[key] + (key in queues ? ` (${formatNumber(queues[key])})` : ""), key));
  if (menu.textContent !== options.map((option) => option.text).join("")) menu.replaceChildren(...options);
  menu.value = queue;
  getButton("class-filter").replaceChildren(label ? renderShortName(label) : "All labels");
  getButton("pair-filter").replaceChildren(...(suggested ? ["→ ", renderShortName(suggested)] : ["All confusions"]));
  getButton("pair-filter").disabled = isBrowsing() || !pairs.length;
  for (const id of ["class-filter", "pair-filter", "retrain"]) getButton(id).hidden = is_sampling;
  findElement("#mode span", HTMLElement).textContent = isGrid() ? "Single" : "Grid";
  getButton("mode").disabled = isSetQueue();
}

async function filterByLabel() {
  const all = isBrowsing() ? [] : [{ text: "All labels", parts: ["All labels"], value: "" }];
  const label = await pickOption("Filter by label", [...all, ...listClassOptions()]);
  if (label !== undefined) navigate({ label, suggested: "" });
}

async function filterByPair() {
  const options = state.overview.pairs.map(([label, suggested, count]) => ({
    text: `${label} ${suggested}`,
    parts: [renderName(label), " → ", renderName(suggested), ` (${count})`],
    value: { label, suggested },
  }));
  const all = { text: "All confusions", parts: ["All confusions"], value: { label: "", suggested: "" } };
  const pair = await pickOption("Filter by confused pair", [all, ...options]);
  if (pair) navigate(pair);
}

export function mountHeader() {
  subscribe(["overview", "location"], drawHeader);
  for (const tab of tabs) tab.onclick = () => navigate({ view: tab.dataset.view, search: "" });
  getButton("class-filter").onclick = filterByLabel;
  getButton("pair-filter").onclick = filterByPair;
  getButton("mode").onclick = toggleMode;
  // The menu keeps the focus when it is operated with the keyboard.
  let isPointerInput = false;
  menu.onpointerdown = () => (isPointerInput = true);
  menu.onkeydown = () => {
    isPointerInput = false;
  };
  menu.onchange = () => {
    navigate({ queue: menu.value, suggested: "" });
    if (isPointerInput) releaseFocus();
  };
}
