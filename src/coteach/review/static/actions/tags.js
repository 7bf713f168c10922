// Edits the tags that accepting the single view's image will save.

/** @import { ImageItem } from "../state/types.js" */

import { emitEvent } from "../state/store.js";

/**
 * A tag that is not shown yet is added.
 * @param {ImageItem} item
 * @param {string} name
 * @param {boolean} isProposed
 */
export function proposeTag(item, name, isProposed) {
  const tags = (item.tags ??= []);
  const entry = tags.find((other) => other.name === name);
  if (entry) entry.is_proposed = isProposed;
  else tags.push({ name, is_present: false, is_proposed: isProposed, probability: null, version: null });
  const names = tags.filter((tag) => tag.is_proposed).map((tag) => tag.name);
  item.suggested = names.sort().join("; ") || "(no tags)";
  emitEvent("tags");
}
