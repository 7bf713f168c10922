// Tiles never scroll: a container holds only as many as fit, each as large as possible.

const MIN_WIDTH_REM = 7;
const MIN_IMAGE_HEIGHT_REM = 4.5;
const LINE_HEIGHT_REM = 1.2;

/**
 * Sets the rows and columns of `container`, and returns the number of tiles that fit in it.
 * @param {HTMLElement} container
 * @param {number} itemCount
 * @param {number} lineCount The number of lines in each caption.
 */
export function fitTiles(container, itemCount, lineCount) {
  const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
  const [width, height] = [container.clientWidth / rem, container.clientHeight / rem];
  const captionHeight = lineCount * LINE_HEIGHT_REM + 1;
  const maxColumns = Math.max(1, Math.floor(width / MIN_WIDTH_REM));
  const maxRows = Math.max(1, Math.floor(height / (MIN_IMAGE_HEIGHT_REM + captionHeight)));
  const shownCount = Math.min(itemCount, maxColumns * maxRows);
  /** @param {number} columns */
  const measureSide = (columns) => Math.min(width / columns, height / Math.ceil(shownCount / columns) - captionHeight);
  const options = Array.from({ length: Math.min(maxColumns, shownCount) }, (_, index) => index + 1);
  const columnCount = options.reduce((best, option) => (measureSide(option) > measureSide(best) ? option : best), 1);
  container.style.setProperty("--columns", String(columnCount));
  container.style.setProperty("--rows", String(Math.ceil(shownCount / columnCount)));
  return shownCount;
}

/** @param {HTMLElement} container */
export const getColumnCount = (container) => Number(container.style.getPropertyValue("--columns"));
