/** @import { ClassList, Estimate, HistoryPage, ImageItem, MapData, Overview, QueueScreen, RetrainingStatus, SaveResult, Work } from "../state/types.js" */

import { state } from "../state/store.js";

/**
 * @typedef {"decisions" | "revert" | "rename" | "move-block"} SavingEndpoint
 * @typedef {{overview: Overview, retraining: RetrainingStatus | null}} GetResponses
 * @typedef {{screen: QueueScreen, estimate: Estimate | null, history: HistoryPage, classes: ClassList}
 *   & {work: Work, map: MapData, image: ImageItem | null, "prepare-search": number, "add-class": string}
 *   & Record<"similar" | "search", number[]>
 *   & Record<SavingEndpoint, SaveResult> & Record<"relocate" | "retrain" | "cancel-retraining", null>} PostResponses
 */

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function sendRequest(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server is not answering. Start coteach review again, and open the address that it prints.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/**
 * @template {keyof GetResponses} Endpoint
 * @param {Endpoint} endpoint
 * @returns {Promise<GetResponses[Endpoint]>}
 */
export const getJson = (endpoint) => sendRequest(endpoint);

/**
 * @template {keyof PostResponses} Endpoint
 * @param {Endpoint} endpoint
 * @param {object} body
 * @returns {Promise<PostResponses[Endpoint]>}
 */
export const postJson = (endpoint, body = {}) =>
  sendRequest(`${state.overview.run}/${endpoint}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });
