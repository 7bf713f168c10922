// Starts and polls a retraining, and then opens the new run's queue.

import { DEFAULT_LOCATION, emitEvent, state, updateState } from "../state/store.js";
import { sleep } from "../utils/timing.js";
import { getJson, postJson } from "./api.js";
import { loadOverview, refreshView } from "./loading.js";
import { setLocation } from "./navigation.js";
import { runTask, setError } from "./tasks.js";

const POLL_INTERVAL_MS = 200;
const PENDING_KEY = "awaits retraining"; // In sessionStorage, so that a reload does not lose the result.

async function openNewRun() {
  await loadOverview();
  setLocation({ ...DEFAULT_LOCATION, view: state.location.view === "queue" ? "queue" : "overview", mode: state.location.mode });
  await refreshView();
}

/** @param {boolean} isRequested False on page load, when a retraining may already be running. */
export async function pollRetraining(isRequested = false) {
  if (state.isPollingRetraining) return;
  updateState({ isPollingRetraining: true });
  try {
    let status = await getJson("retraining");
    const isUnreported = status && (status.state === "running" || status.run !== state.overview.run);
    if (!isUnreported && !sessionStorage.getItem(PENDING_KEY)) return;
    for (let isFirst = true; status?.state === "running"; isFirst = false) {
      updateState({ retraining: status }, "retraining");
      if (isRequested && isFirst) emitEvent("retraining-announced");
      await sleep(POLL_INTERVAL_MS);
      status = await getJson("retraining");
    }
    sessionStorage.removeItem(PENDING_KEY);
    if (!status) return;
    if (status.state === "finished") await runTask(openNewRun);
    updateState({ retraining: status }, "retraining");
    emitEvent("retraining-announced");
  } catch (error) {
    emitEvent("retraining-unreachable");
    setError(error);
  } finally {
    updateState({ isPollingRetraining: false }, "retraining-ended");
  }
}

export function startRetraining() {
  if (state.isPollingRetraining) return emitEvent("retraining-announced");
  runTask(async () => {
    await postJson("retrain");
    sessionStorage.setItem(PENDING_KEY, "true");
    pollRetraining(true);
  });
}

export const cancelRetraining = () => runTask(() => postJson("cancel-retraining"));
