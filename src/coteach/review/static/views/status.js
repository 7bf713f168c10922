// The header's counts and noise estimate.

import { isBrowsing, isSetQueue } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { getElement, showText } from "../utils/dom.js";
import { formatCount, formatNumber } from "../utils/text.js";

function drawCounts() {
  const { total, left, skipped } = state.screen;
  const doneCount = isBrowsing() ? skipped : total - left;
  const parts = [`${formatNumber(doneCount)} of ${formatCount(total, isSetQueue() ? "set" : "image")} ${isBrowsing() ? "browsed" : "decided"}`];
  if (skipped && !isBrowsing()) parts.push(`${formatNumber(skipped)} skipped`);
  getElement("counts").textContent = parts.join(" · ");
  Object.assign(getElement("progress"), { max: total || 1, value: doneCount });
}

function drawEstimate() {
  const { estimate } = state;
  if (!estimate || estimate.noise_rate === null) {
    getElement("estimate").textContent = "";
    showText("advice", "");
    return;
  }
  // As in the terminal, the interval is rounded outwards.
  const [low, high] = [Math.floor, Math.ceil].map((round, index) => (round(1000 * estimate.noise_interval[index]) / 10).toFixed(1));
  const rate = (100 * estimate.noise_rate).toFixed(1);
  getElement("estimate").textContent = `about ${formatNumber(estimate.wrong_left)} wrong left in training: ${rate}% (${low}% to ${high}%)`;
  const isLowYield = !estimate.is_worthwhile && ["suspects", "all"].includes(state.location.queue);
  const odds = estimate.expected_yield > 0.01 ? `about 1 in ${Math.round(1 / estimate.expected_yield)}` : "under 1 in 100";
  showText("advice", isLowYield ? `More reviewing here is no longer worth it: ${odds} of the next labels should be wrong.` : "");
}

export function mountStatus() {
  subscribe(["screen"], drawCounts);
  subscribe(["estimate"], drawEstimate);
}
