// The page's state. Only actions update it; views read it, and subscribe to its events.

/**
 * @import { Choice, ClassList, Conflict, Estimate, HistoryPage, ImageChoice, MapData, MessagePart } from "./types.js"
 * @import { Overview, PageLocation, QueueScreen, RetrainingStatus, UndoStep, Work } from "./types.js"
 */

/**
 * @typedef {object} State
 * @property {Overview} overview
 * @property {ReadonlyMap<string, string>} shortNames The abbreviation of each class name.
 * @property {Readonly<PageLocation>} location
 * @property {QueueScreen} screen
 * @property {number} tileCount The number of the screen's items that fit in the grid.
 * @property {number} cursor The index of the current tile.
 * @property {ReadonlyMap<number, Choice>} marks By row, the choice that saving the grid will send.
 * @property {ReadonlySet<number>} skipped The rows that the current queue passes over.
 * @property {ReadonlySet<number>} postponed The rows that the user has skipped, in any queue.
 * @property {{key: string, rows: number[]}} found The rows of the last search or selection.
 * @property {Work} work
 * @property {MapData | null} map
 * @property {string} searchNote
 * @property {readonly UndoStep[]} undoSteps
 * @property {readonly UndoStep[]} redoSteps
 * @property {Estimate | null} estimate
 * @property {"current" | "fetching" | "stale"} estimateStatus "stale" if the screen changed during a request.
 * @property {HistoryPage} history
 * @property {number} historyPageCount
 * @property {ClassList} classList
 * @property {{conflicts: Conflict[], resolve: (choices: ImageChoice[]) => void} | null} conflictPrompt
 * @property {RetrainingStatus | null} retraining
 * @property {boolean} isPollingRetraining
 * @property {number} pendingTaskCount
 * @property {MessagePart[]} message
 * @property {string} error
 */

/**
 * @typedef {"overview" | "location" | "screen-requested" | "screen" | "marks" | "tags" | "cursor-moved"
 *   | "estimate" | "history" | "classes" | "work" | "find" | "map" | "search-note" | "conflicts" | "data-relocated" | "tasks" | "message" | "error"
 *   | "retraining" | "retraining-announced" | "retraining-unreachable" | "retraining-ended"} StateEvent
 */

/** @type {Readonly<PageLocation>} */
export const DEFAULT_LOCATION = { view: "overview", queue: "suspects", label: "", suggested: "", mode: "single", search: "" };

/** @type {Readonly<State>} */
export const state = {
  overview: {
    run: "",
    name: "",
    classes: [],
    renames: {},
    short_names: [],
    queues: [],
    is_sampling: false,
    tags: null,
    spot_check_notice: null,
    retrain_obstacle: null,
  },
  shortNames: new Map(),
  location: DEFAULT_LOCATION,
  screen: { items: [], total: 0, left: 0, skipped: 0, class_count: 0, renames: {} },
  tileCount: 0,
  cursor: 0,
  marks: new Map(),
  skipped: new Set(),
  postponed: new Set(),
  found: { key: "", rows: [] },
  work: { cards: [], pairs: [], name_matches: {}, unused_count: 0, relabel_command: "" },
  map: null,
  searchNote: "",
  undoSteps: [],
  redoSteps: [],
  estimate: null,
  estimateStatus: "current",
  history: { entries: [], total: 0 },
  historyPageCount: 1,
  classList: { classes: [], faults: [] },
  conflictPrompt: null,
  retraining: null,
  isPollingRetraining: false,
  pendingTaskCount: 0,
  message: [],
  error: "",
};

/** @type {{events: StateEvent[], listener: () => void}[]} */
const subscriptions = [];

/**
 * @param {StateEvent[]} events
 * @param {() => void} listener
 */
export function subscribe(events, listener) {
  subscriptions.push({ events, listener });
}

/**
 * Calls the listeners synchronously, so the page is drawn when this returns.
 * @param {StateEvent} event
 */
export function emitEvent(event) {
  for (const { events, listener } of subscriptions) if (events.includes(event)) listener();
}

/**
 * @param {Partial<State>} changes
 * @param {StateEvent} [event]
 */
export function updateState(changes, event) {
  Object.assign(state, changes);
  if (event) emitEvent(event);
}
