// Fetches the data of the current view.

import { isGrid, normaliseLocation } from "../state/selectors.js";
import { emitEvent, state, updateState } from "../state/store.js";
import { abbreviateNames } from "../utils/text.js";
import { sleep } from "../utils/timing.js";
import { getJson, postJson } from "./api.js";
import { restoreSteps } from "./steps.js";
import { runTask } from "./tasks.js";

const GRID_SIZE = 24;
const PRELOADED_COUNT = 2;
const HISTORY_PAGE_SIZE = 50;
const ESTIMATE_DELAY_MS = 50; // The image requests go first.

export async function loadOverview() {
  const previousRun = state.overview.run;
  const overview = await getJson("overview");
  updateState({ overview, shortNames: abbreviateNames(overview.classes) });
  if (previousRun !== overview.run) restoreSteps();
  updateState({ location: normaliseLocation(state.location) }, "overview");
}

export function refreshView() {
  const { view } = state.location;
  return view === "history" ? loadHistory() : view === "classes" ? loadClasses() : loadScreen();
}

function buildQuery() {
  const { queue, label, suggested } = state.location;
  return { queue, label: label || null, suggested: suggested || null };
}

async function loadScreen() {
  const limit = isGrid() ? GRID_SIZE : 1 + PRELOADED_COUNT;
  emitEvent("screen-requested");
  const screen = await postJson("screen", { ...buildQuery(), limit, skipped: [...state.skipped] });
  if (JSON.stringify(screen.renames) !== JSON.stringify(state.overview.renames)) await loadOverview();
  updateState({ screen, cursor: 0, tileCount: 0 }, "screen");
  refreshEstimate();
}

// Runs outside the task queue, so that no image waits for it, with at most one request in flight.
async function refreshEstimate() {
  if (state.estimateStatus !== "current") return updateState({ estimateStatus: "stale" });
  do {
    updateState({ estimateStatus: "fetching" });
    await sleep(ESTIMATE_DELAY_MS);
    await postJson("estimate", buildQuery()).then(
      (estimate) => updateState({ estimate }, "estimate"),
      () => {}, // The next task reports an unreachable server.
    );
  } while (isEstimateStale());
  updateState({ estimateStatus: "current" });
}

const isEstimateStale = () => state.estimateStatus === "stale";

async function loadHistory() {
  const query = { text: state.location.search, limit: state.historyPageCount * HISTORY_PAGE_SIZE };
  const [history] = await Promise.all([postJson("history", query), loadOverview()]);
  updateState({ history }, "history");
}

export const loadMoreHistory = () =>
  runTask(() => {
    updateState({ historyPageCount: state.historyPageCount + 1 });
    return refreshView();
  });

async function loadClasses() {
  const [classList] = await Promise.all([postJson("classes"), loadOverview()]);
  updateState({ classList }, "classes");
}

/**
 * Resolves to the server's reason why an image failed to load, or to null if it gives none.
 * @param {string} url
 */
export async function fetchImageError(url) {
  const response = await fetch(url).catch(() => null);
  return response && !response.ok ? response.text() : null;
}

/**
 * @param {string} directory The data's new directory.
 * @param {number} row An image that the server must find there.
 */
export const relocateData = (directory, row) =>
  runTask(async () => {
    await postJson("relocate", { directory, row });
    await refreshView();
    emitEvent("data-relocated");
  });
