// Shows why an image failed to load, and asks for the data's new directory.

import { fetchImageError, relocateData } from "../actions/loading.js";
import { getElement, getInput } from "../utils/dom.js";
import { isLoaded } from "./images.js";

/** @param {HTMLImageElement[]} images */
export async function reportMissingImages(images) {
  const [form, missing] = [getElement("missing"), images.find((image) => !isLoaded(image))];
  const reason = missing ? await fetchImageError(missing.src) : null;
  form.hidden = reason === null;
  if (!missing || form.hidden) return;
  getElement("missing-reason").textContent = `Cannot show ${reason}. If the data has moved, say where to.`;
  form.onsubmit = (event) => {
    event.preventDefault();
    relocateData(getInput("new-directory").value.trim(), Number(missing.src.split("/").at(-1)));
  };
}
