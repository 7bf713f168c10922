import { createElement, getDialog, getElement, isComposing, isRepeatedClick } from "../utils/dom.js";

/**
 * Ignores the second click of the double-click that opened the dialog.
 * @param {MouseEvent} event
 */
function rejectRepeatedClick(event) {
  if (!isRepeatedClick(event) || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  event.stopPropagation();
}

/**
 * Resolves to whether the user confirms. No button has the initial focus, so a stray Enter has no effect.
 * @param {{title: string, body: Node[], confirm: string, cancel?: string}} question
 * @returns {Promise<boolean>}
 */
export function askQuestion({ title, body, confirm, cancel = "Cancel" }) {
  const dialog = getDialog("question");
  const { promise, resolve } = Promise.withResolvers();
  getElement("question-title").textContent = title;
  getElement("question-body").replaceChildren(...body);
  getElement("question-confirm").textContent = confirm;
  getElement("question-cancel").textContent = cancel;
  getElement("question-cancel").onclick = () => dialog.close();
  dialog.onkeydown = (event) => {
    if (event.key === "Enter" && (isComposing(event) || event.repeat)) event.preventDefault();
  };
  dialog.addEventListener("click", rejectRepeatedClick, true);
  dialog.onclose = () => resolve(dialog.returnValue === "confirm");
  dialog.returnValue = "";
  dialog.showModal();
  const textField = dialog.querySelector("input[type=text]");
  (textField instanceof HTMLInputElement ? textField : getElement("question-title")).focus();
  return promise;
}

/**
 * Asks until a name is accepted or the user cancels. A refused name stays in the field.
 * @param {{title: string, confirm: string, note: string}} question
 * @param {string} value
 * @param {(name: string) => Promise<string>} submitName Resolves to the reason for a refusal, if any.
 */
export async function askForName({ title, confirm, note }, value, submitName) {
  const input = createElement("input", { type: "text", value, required: true, dir: "auto", ariaLabel: "The name" });
  const refusal = createElement("p", { role: "alert", className: "given" });
  while (await askQuestion({ title, body: [input, refusal, createElement("p", {}, note)], confirm })) {
    refusal.textContent = await submitName(input.value);
    if (!refusal.textContent) return;
  }
}
