/** @import { Choice, ImageItem } from "./types.js" */

/** @type {Choice} */
export const DROP = { action: "drop", label: "" };
/** @type {Choice} */
export const WITHDRAW = { action: "", label: "" };

/**
 * @param {string | null | undefined} label
 * @returns {Choice | null}
 */
export const createLabelChoice = (label) => (label ? { action: "label", label } : null);

/** @param {ImageItem} item */
export const getKeepingChoice = (item) => (item.is_dropped ? DROP : createLabelChoice(item.label));

/**
 * @param {Choice | null} a
 * @param {Choice | null} b
 */
export const isSameChoice = (a, b) => a?.action === b?.action && a?.label === b?.label;
