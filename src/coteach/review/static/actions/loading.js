// Fetches the data of the current view.

import { isFoundQueue, isGrid, normaliseLocation } from "../state/selectors.js";
import { emitEvent, state, updateState } from "../state/store.js";
import { sleep } from "../utils/timing.js";
import { getJson, postJson } from "./api.js";
import { restoreSteps, storeSteps } from "./steps.js";
import { runTask, setError } from "./tasks.js";

const GRID_SIZE = 24;
const PRELOADED_COUNT = 2;
const HISTORY_PAGE_SIZE = 50;
const ESTIMATE_DELAY_MS = 50; // The image requests go first.

export async function loadOverview() {
  const previousRun = state.overview.run;
  const overview = await getJson("overview");
  updateState({ overview, shortNames: new Map(overview.short_names) });
  if (previousRun !== overview.run) restoreSteps();
  updateState({ location: normaliseLocation(state.location) }, "overview");
}

export function refreshView() {
  const loaders = { overview: loadWorkView, find: loadFindView, history: loadHistory, classes: loadClasses };
  return (Object.entries(loaders).find(([view]) => view === state.location.view)?.[1] ?? loadScreen)();
}

export const loadWork = async () => updateState({ work: await postJson("work", { rows: [...state.postponed] }) });

async function loadWorkView() {
  await Promise.all([loadWork(), loadOverview()]);
  emitEvent("work");
}

// The map and the text tower can take seconds, so they load outside the task queue.
function loadFindView() {
  emitEvent("find");
  postJson("map").then((map) => updateState({ map }, "map"), setError);
  postJson("prepare-search").then(
    (share) => updateState({ searchNote: describeSearch(share) }, "search-note"),
    (error) => updateState({ searchNote: `Not available: ${error.message}.` }, "search-note"),
  );
}

/** @param {number} measuredShare */
const describeSearch = (measuredShare) =>
  measuredShare === 1
    ? "The best matches come first, even if none fits."
    : `The model that understands words saw ${Math.ceil(100 * measuredShare)}% of these images. The rest are estimated, ` +
      "which finds kinds of object better than details. Train with --cascade-share 1 to show it all of them.";

/** Resolves to the rows that the location's queue lists, if the page supplies them. */
async function listQueueRows() {
  const { queue, search } = state.location;
  const key = `${queue} ${search}`;
  if ((queue === "similar" || queue === "search") && key !== state.found.key) {
    updateState({ found: { key, rows: await postJson(queue, queue === "search" ? { text: search } : { row: Number(search) }) } });
    storeSteps();
  }
  if (isFoundQueue()) return key === state.found.key ? state.found.rows : [];
  return queue === "skipped" ? [...state.postponed] : [];
}

/** @param {number} row */
export const fetchImageItem = (row) => postJson("image", { row });

function buildQuery() {
  const { queue, label, suggested } = state.location;
  return { queue, label: label || null, suggested: suggested || null };
}

async function loadScreen() {
  const limit = isGrid() ? GRID_SIZE : 1 + PRELOADED_COUNT;
  emitEvent("screen-requested");
  const screen = await postJson("screen", { ...buildQuery(), limit, skipped: [...state.skipped], rows: await listQueueRows() });
  const isRenamed = JSON.stringify(screen.renames) !== JSON.stringify(state.overview.renames);
  if (isRenamed || screen.class_count !== state.overview.classes.length) await loadOverview();
  if (!screen.items.length && !state.overview.is_sampling) await loadWork();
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
