// Formatting of counts, and abbreviation and search of class names.

const MAX_PLAIN_LENGTH = 16;
const MIN_ELIDED_PREFIX = 9;
const HEAD_LENGTH = 3;
const MAX_KEPT_PREFIX = 6;

/** @param {number} count */
export const formatNumber = (count) => count.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Maps each name to its abbreviation, which elides the middle of a long prefix shared with another name.
 * @param {string[]} names
 */
export function abbreviateNames(names) {
  const sorted = names.toSorted();
  return new Map(
    sorted.map((name, index) => {
      const letters = [...name.normalize()];
      const neighbours = [sorted[index - 1], sorted[index + 1]].map((other = "") => [...other.normalize()]);
      const prefixLength = Math.max(...neighbours.map((other) => measureCommonPrefix(letters, other)));
      const wordStart = letters.slice(0, prefixLength).findLastIndex((letter) => /[\s\p{P}]/u.test(letter)) + 1;
      const start = Math.max(wordStart, prefixLength - MAX_KEPT_PREFIX);
      const isElided = letters.length > MAX_PLAIN_LENGTH && start >= MIN_ELIDED_PREFIX;
      return [name, isElided ? [...letters.slice(0, HEAD_LENGTH), "…", ...letters.slice(start)].join("") : name];
    }),
  );
}

/**
 * @param {string[]} letters
 * @param {string[]} other
 */
function measureCommonPrefix(letters, other) {
  const index = letters.findIndex((letter, position) => letter !== other[position]);
  return index < 0 ? letters.length : index;
}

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
