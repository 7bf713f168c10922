// The dialog with a retraining's progress and result.

import { cancelRetraining, startRetraining } from "../actions/retraining.js";
import { state, subscribe } from "../state/store.js";
import { createElement, findElement, getDialog, getElement } from "../utils/dom.js";

const TITLES = { running: "Retraining", failed: "Retraining failed", finished: "The new run is open" };

function drawRetraining() {
  if (!state.retraining) return;
  const { state: stage, message, seconds, epochs: [epoch, epochCount], changes } = state.retraining;
  const [progress, isRunning] = [getElement("retraining-progress"), stage === "running"];
  if (isRunning) getElement("retrain").textContent = "Retraining…";
  getElement("retraining-title").textContent = TITLES[stage];
  progress.hidden = getElement("retraining-cancel").hidden = !isRunning;
  if (epoch) Object.assign(progress, { max: epochCount, value: epoch });
  else progress.removeAttribute("value");
  const texts = { running: `${message} (${seconds} s)`, failed: message, finished: `It is ${state.overview.name}. The old run is unchanged.` };
  getElement("retraining-message").textContent = texts[stage];
  getElement("changes").hidden = stage !== "finished";
  const rows = changes.map((cells) => createElement("tr", {}, ...cells.map((text) => createElement("td", {}, text))));
  findElement("#changes tbody", HTMLElement).replaceChildren(...rows);
}

export function mountRetraining() {
  const dialog = getDialog("retraining");
  subscribe(["retraining"], drawRetraining);
  subscribe(["retraining-announced"], () => dialog.open || dialog.showModal());
  subscribe(["retraining-unreachable"], () => dialog.close());
  subscribe(["retraining-ended"], () => (getElement("retrain").textContent = "Retrain"));
  getElement("retrain").onclick = startRetraining;
  getElement("retraining-cancel").onclick = cancelRetraining;
}
