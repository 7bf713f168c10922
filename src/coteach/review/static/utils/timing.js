/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
