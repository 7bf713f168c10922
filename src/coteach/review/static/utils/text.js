// Formatting of counts, and search of class names.

/** @param {number} count */
export const formatNumber = (count) => count.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Removes case, accents, spaces and punctuation.
 * @param {string} text
 */
const foldText = (text) => text.normalize("NFKD").toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

/**
 * Returns the entries that contain every word of `query`, the closest match first.
 * @template Entry
 * @param {Entry[]} entries
 * @param {string} query
 * @param {(entry: Entry) => string} getText
 */
export function searchEntries(entries, query, getText) {
  const words = query.split(/\s+/).filter(Boolean);
  if (!words.length) return entries;
  /** @type {typeof foldText} */
  const fold = words.every(foldText) ? foldText : (text) => text.toLowerCase();
  const [phrase, terms] = [fold(words.join(" ")), words.map(fold)];
  const matches = entries.flatMap((entry) => {
    const text = fold(getText(entry));
    if (!terms.every((term) => text.includes(term))) return [];
    const rank = getText(entry) === query.trim() ? 0 : text.startsWith(phrase) ? 1 : text.includes(phrase) ? 2 : 3;
    return [{ entry, rank, length: text.length }];
  });
  return matches.sort((a, b) => a.rank - b.rank || a.length - b.length).map(({ entry }) => entry);
}
