// JSDoc types of the server's responses and of the state. The browser never loads this file.

/**
 * @typedef {{action: "label" | "drop" | "", label: string}} Choice An empty action withdraws a decision.
 * @typedef {Choice & {image: string, version: string | null, renamed_class?: string, tag?: string}} ImageChoice
 * @typedef {{choice: ImageChoice, row: number | null, saved: Choice}} Conflict
 * @typedef {{step: number, saved_count: number, conflicts: Conflict[]}} SaveResult
 */

/**
 * @typedef {object} Overview
 * @property {string} run
 * @property {string} name
 * @property {string[]} classes
 * @property {Record<string, string>} renames
 * @property {[name: string, abbreviation: string][]} short_names
 * @property {string[]} queues
 * @property {boolean} is_sampling
 * @property {string[] | null} tags Null if each image has one class.
 * @property {string | null} spot_check_notice
 * @property {string | null} retrain_obstacle
 */

/**
 * A spot check omits the audit's fields, and a grid omits the examples and the twins.
 * @typedef {object} ImageItem
 * @property {number} row
 * @property {string} image
 * @property {string | null} label
 * @property {string | null} given
 * @property {boolean} is_dropped
 * @property {string} split
 * @property {string} version
 * @property {string | null} [suggested]
 * @property {boolean} [is_expected_wrong]
 * @property {number | null} [p_wrong]
 * @property {number | null} [confidence] That of the suggestion for an unlabelled image.
 * @property {boolean} [outlier]
 * @property {string} [votes]
 * @property {string | null} [earlier_decision]
 * @property {boolean} [conflict]
 * @property {boolean} [leak]
 * @property {ImageItem[]} [twins]
 * @property {number[]} [label_examples]
 * @property {number[]} [suggested_examples]
 * @property {string} [tag] The item stands for this one tag, whose two values are its labels.
 * @property {TagEntry[]} [tags] Those that a decision on the item settles.
 */

/** @typedef {{name: string, is_present: boolean, is_proposed: boolean, probability: number | null, version: string | null}} TagEntry */

/** @typedef {{row: number, members: ImageItem[], size: number, suggested: string | null, can_differ: boolean}} SetItem */

/**
 * @typedef {object} QueueScreen
 * @property {(ImageItem | SetItem)[]} items
 * @property {number} total
 * @property {number} left
 * @property {number} skipped
 * @property {number} class_count
 * @property {Record<string, string>} renames
 * @property {{accuracy: string, noise_rate: string} | null} [result]
 */

/**
 * @typedef {object} Estimate
 * @property {number} wrong_left
 * @property {number | null} noise_rate
 * @property {[low: number, high: number]} noise_interval
 * @property {number} expected_yield
 * @property {boolean} is_worthwhile
 */

/**
 * @typedef {Required<ImageChoice> & {row: number | null, given: string | null, source: string, time: string | null}} HistoryEntry
 * @typedef {{entries: HistoryEntry[], total: number}} HistoryPage
 * @typedef {{name: string, images: number, suspects: number}} ClassEntry
 * @typedef {{kind: string, label: string, other: string, count: number, rows: number[], sides: number[][]}} ClassFault
 * @typedef {{classes: ClassEntry[], faults: ClassFault[]}} ClassList
 */

/**
 * @typedef {object} RetrainingStatus
 * @property {"running" | "failed" | "finished"} state
 * @property {string} message
 * @property {number} seconds
 * @property {[completed: number, total: number]} epochs
 * @property {string} run
 * @property {[name: string, before: string, after: string][]} changes
 */

/**
 * @typedef {{view: string, queue: string, label: string, suggested: string, mode: string, search: string}} PageLocation
 * @typedef {string | {className: string} | {choice: Choice} | {savedRows: number[]}} MessagePart
 * @typedef {[row: number, before: Choice | null, after: Choice | null]} MarkChange
 * @typedef {{marks?: MarkChange[], skipped?: number[], postponed?: number[]}} Effects
 * @typedef {Effects & {step?: number, location: PageLocation}} UndoStep `step` is the server's id of a save.
 */

/**
 * @typedef {{kind: string, open: number, total: number}} WorkCard
 * @typedef {object} Work
 * @property {WorkCard[]} cards The most useful first.
 * @property {[label: string, suggested: string, open: number][]} pairs
 * @property {Record<string, string>} name_matches
 * @property {number} unused_count
 * @property {string} relabel_command
 */

/**
 * @typedef {object} MapData
 * @property {number[]} rows
 * @property {number[]} xs From 0 to `extent`.
 * @property {number[]} ys
 * @property {number[]} labels Indices into `classes`; −1 for no label.
 * @property {number[]} percents_wrong
 * @property {[name: string, colour: string][]} classes
 * @property {number} extent
 * @property {number} image_count
 * @property {number} sampled_count
 */

export {};
