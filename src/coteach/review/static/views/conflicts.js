// Asks which of two concurrent decisions on an image to keep.

/** @import { Conflict } from "../state/types.js" */

import { state, subscribe } from "../state/store.js";
import { createElement } from "../utils/dom.js";
import { formatCount } from "../utils/text.js";
import { createImage } from "./images.js";
import { renderChoice, renderFileName, renderName } from "./names.js";
import { askQuestion } from "./question.js";

/** @param {Conflict} conflict */
function renderConflict({ choice, row, saved }) {
  const [savedRadio, ownRadio] = [true, false].map((checked) => createElement("input", { type: "radio", name: `${choice.image} ${choice.tag}`, checked }));
  const labels = [
    createElement("label", {}, savedRadio, " Saved elsewhere: ", renderChoice(saved, renderName)),
    createElement("label", {}, ownRadio, " Yours: ", renderChoice(choice, renderName)),
  ];
  const subject = choice.renamed_class ? renderName(choice.renamed_class) : renderFileName(choice.image);
  const thumbnail = row === null ? "" : createImage(row, "small");
  const node = createElement("div", { className: "conflict" }, thumbnail, createElement("div", {}, subject, ...labels));
  return { node, choice, ownRadio };
}

async function promptForConflicts() {
  if (!state.conflictPrompt) return;
  const { conflicts, resolve } = state.conflictPrompt;
  const entries = conflicts.map(renderConflict);
  const explanation = "These were decided in another tab, run or editor after this screen was loaded. Which should stand?";
  const isConfirmed = await askQuestion({
    title: formatCount(entries.length, "conflict"),
    body: [createElement("p", {}, explanation), ...entries.map(({ node }) => node)],
    confirm: "Save the selected",
    cancel: "Keep those saved elsewhere",
  });
  resolve(entries.filter(({ ownRadio }) => isConfirmed && ownRadio.checked).map(({ choice }) => choice));
}

export const mountConflicts = () => subscribe(["conflicts"], promptForConflicts);
