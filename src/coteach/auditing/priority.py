"""Which unlabelled rows to label next: doubtful ones that stand for many others.

It is greedy facility location with each row weighted by its doubt, after Bae, Oliveira and
Sutherland, "Uncertainty Herding" (2025).
"""

import heapq

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.embedding import UNIT
from coteach.auditing.isolation import select_evenly

MAX_CANDIDATE_COUNT, MAX_LABELLED_COUNT, MAX_SELECTED_COUNT = 4000, 10_000, 1000


def compute_priorities(
    embeddings: np.ndarray, posterior: np.ndarray, labelled: np.ndarray
) -> np.ndarray:
    """Return the unlabelled rows' ranks, from 1 for the first to above 0 for the last.

    Args:
        embeddings: Of the unlabelled rows, as `Embedder` gives them.
        posterior: Their probabilities of two classes or more.
        labelled: The embeddings of the labelled rows.
    """
    top = np.sort(posterior, 1)[:, -2:]
    doubts = (1 - top[:, 1] + top[:, 0]).astype(np.float32)
    by_doubt = np.argsort(-doubts, kind="stable")
    candidates = by_doubt[:MAX_CANDIDATE_COUNT]
    vectors, coverage = embeddings[candidates].astype("f") / UNIT, np.zeros(len(candidates), "f")
    labelled = select_evenly(labelled, MAX_LABELLED_COUNT).astype("f") / UNIT
    for block in list_blocks(len(labelled)):
        coverage = np.maximum(coverage, _compute_kernel(labelled[block], vectors).max(0))
    selected = candidates[_select_greedily(vectors, doubts[candidates], coverage)]
    priorities = np.empty(len(embeddings), np.float32)
    order = np.r_[selected, by_doubt[~np.isin(by_doubt, selected)]]
    priorities[order] = 1 - np.arange(len(order)) / len(order)
    return priorities


def _compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first @ second.T).clip(0, 1))


def _select_greedily(vectors: np.ndarray, weights: np.ndarray, coverage: np.ndarray) -> list[int]:
    """A row's gain only falls, so it is recomputed only when it reaches the top of the heap."""
    kernel, selected = _compute_kernel(vectors, vectors), list[int]()

    def compute_entry(row: int) -> tuple[float, int]:
        return -float(np.maximum(kernel[row] - coverage, 0) @ weights), row

    heap = sorted(map(compute_entry, range(len(vectors))))
    while heap and len(selected) < MAX_SELECTED_COUNT:
        entry = compute_entry(heapq.heappop(heap)[1])
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            selected.append(entry[1])
            np.maximum(coverage, kernel[entry[1]], out=coverage)
    return selected
