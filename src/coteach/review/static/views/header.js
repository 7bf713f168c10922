// The tabs, the queue menu and the filters.

import { loadWork } from "../actions/loading.js";
import { navigate, toggleMode } from "../actions/navigation.js";
import { runTask } from "../actions/tasks.js";
import { isBrowsing, isFoundQueue, isGrid, isSetQueue, listQueues, listViews } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { findElement, getButton, getElement, releaseFocus } from "../utils/dom.js";
import { renderName, renderShortName } from "./names.js";
import { listClassOptions, pickOption } from "./picker.js";
import { TITLES } from "./work.js";

const tabs = findElement("nav", HTMLElement).querySelectorAll("button");
const menu = findElement("#queue", HTMLSelectElement);

function drawHeader() {
  const { name, is_sampling } = state.overview;
  const { view, queue, label, suggested } = state.location;
  document.title = getElement("title").textContent = `${is_sampling ? "Spot check" : "Review"}: ${name}`;
  for (const tab of tabs) {
    tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    tab.hidden = !listViews().includes(tab.dataset.view ?? "");
  }
  const options = [...new Set([...listQueues(), queue])].map((key) => new Option(TITLES[key], key));
  if (menu.textContent !== options.map((option) => option.text).join("")) menu.replaceChildren(...options);
  menu.value = queue;
  getButton("class-filter").replaceChildren(label ? renderShortName(label) : "All labels");
  getButton("pair-filter").replaceChildren(...(suggested ? ["→ ", renderShortName(suggested)] : ["All confusions"]));
  getButton("pair-filter").disabled = isBrowsing() || queue === "skipped";
  getButton("class-filter").disabled = isFoundQueue() || queue === "skipped";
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
  await runTask(loadWork);
  const options = state.work.pairs.map(([label, suggested, count]) => ({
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
  for (const tab of tabs) tab.onclick = () => navigate({ view: tab.dataset.view, search: "", ...(isFoundQueue() ? { queue: "suspects" } : {}) });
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
    navigate({ queue: menu.value, suggested: "", search: "" });
    if (isPointerInput) releaseFocus();
  };
}
