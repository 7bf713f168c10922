import { state } from "../state/store.js";
import { getElement, getMain } from "../utils/dom.js";

/** @param {string} id */
export function showSection(id) {
  for (const section of getMain().querySelectorAll("section")) section.hidden = section.id !== id;
  if (id !== "grid") getElement("grid").replaceChildren();
  document.body.dataset.view = state.location.view;
}
