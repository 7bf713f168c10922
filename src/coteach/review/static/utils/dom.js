/** @typedef {Node | string} Child */

/**
 * Returns the first element under `root` that matches `selector`. Throws if it is not a `type`.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} root
 */
export function findElement(selector, type, root = document) {
  const element = root.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} matches no ${type.name}`);
  return element;
}

/** @param {string} id */
export const getElement = (id) => findElement(`#${id}`, HTMLElement);
/** @param {string} id */
export const getButton = (id) => findElement(`#${id}`, HTMLButtonElement);
/** @param {string} id */
export const getInput = (id) => findElement(`#${id}`, HTMLInputElement);
/** @param {string} id */
export const getDialog = (id) => findElement(`#${id}`, HTMLDialogElement);
export const getMain = () => findElement("main", HTMLElement);

/**
 * Strings become text nodes, so a class name or file name is never parsed as markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {Child} content
 * @param {(event: MouseEvent) => unknown} onclick
 * @param {Partial<HTMLButtonElement>} properties
 */
export const createButton = (content, onclick, properties = {}) =>
  createElement("button", { type: "button", onclick, ...properties }, content);

/**
 * Sets an element's text, and hides the element if `text` is empty.
 * @param {string} id
 * @param {string} text
 */
export const showText = (id, text) => Object.assign(getElement(id), { hidden: !text, textContent: text });

/**
 * Safari sends the Enter that confirms an IME word after the composition has ended, as code 229.
 * @param {KeyboardEvent} event
 */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/**
 * On a non-Latin layout, returns the letter that QWERTY has on the same physical key.
 * @param {KeyboardEvent} event
 */
export function getLetter({ key, code }) {
  const isOtherScript = /^[\p{L}\p{M}]{1,2}$/u.test(key) && !/\p{Script=Latin}/u.test(key);
  return (isOtherScript ? code.replace(/^Key/, "") : key).toLowerCase();
}

/** @param {MouseEvent} [event] */
export const isRepeatedClick = (event) => (event?.detail ?? 0) > 1;

export const releaseFocus = () => getMain().focus();
