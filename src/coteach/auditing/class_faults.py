"""Faults of whole classes: labels that the features cannot tell apart, and misfiled blocks."""

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from coteach.auditing.arrays import encode_one_hot, softmax, sum_by_label

MIN_ROW_COUNT = 10  # A smaller class or block is not tested.
MIN_BLOCK_SHARE = 0.2  # of a label's rows


class ClassFault(NamedTuple):
    """A fault that affects a whole class.

    Attributes:
        kind: "same" if the features cannot tell `label` from `other`, or "block" if many rows
            with `label` appear to be of the class `other`.
        label: The affected label. For "same", it has no more rows than `other`.
        other: The class with which it is confused.
        count: For "same", the row count of both labels; for "block", that of the block.
    """

    kind: Literal["same", "block"]
    label: Any
    other: Any
    count: int  # type: ignore[assignment]


def compute_z_score(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the z-score of the rows' scores for their own labels, against shuffled labels. A few
    well-recognised rows of a rare class can make it significant."""
    shares = np.bincount(labels, minlength=scores.shape[1]) / len(labels)
    centred = scores - scores.mean(0, dtype=float)
    variance = (centred**2 @ shares - (centred @ shares) ** 2).sum()
    return float(
        centred[np.arange(len(labels)), labels].sum() / np.sqrt(max(variance, 1e-8 * len(labels)))
    )


def find_same_classes(
    pred_probs: np.ndarray, logits: list[np.ndarray], labels: np.ndarray, min_z_score: float
) -> np.ndarray:
    """Return an id for each class, shared by classes that are separable from the others but not
    from each other."""
    class_count = pred_probs.shape[1]
    predicted = encode_one_hot(pred_probs.argmax(1), class_count)
    confusions = sum_by_label(predicted, labels, class_count)
    sizes = confusions.sum(1, keepdims=True)
    is_covered = (confusions + confusions.diagonal()[:, None] > sizes / 2) & (
        sizes >= MIN_ROW_COUNT
    )
    is_confused = confusions > sizes / 4
    links = np.triu(is_covered & is_covered.T & (is_confused | is_confused.T), 1)
    for first, second in zip(*np.nonzero(links), strict=True):
        rows = np.flatnonzero((labels == first) | (labels == second))
        is_second, pair = (labels[rows] == second) * 1, np.ix_(rows, [first, second])
        z_scores = [compute_z_score(softmax(part[pair]), is_second) for part in logits]
        links[first, second] = max(z_scores) < min_z_score
    count, ids = connected_components(sparse.csr_array(links), directed=False)
    return np.asarray(ids) if count > 1 else np.arange(class_count)


def list_class_faults(
    labels: np.ndarray, suggested: np.ndarray, is_suspect: np.ndarray, class_ids: np.ndarray
) -> list[ClassFault]:
    """Return the faults with classes as indices, sorted by kind and then by descending count."""
    class_count = len(class_ids)
    sizes = np.bincount(labels[labels >= 0], minlength=class_count)
    same = []
    for class_id in np.flatnonzero(np.bincount(class_ids) > 1):
        largest, *rest = sorted(np.flatnonzero(class_ids == class_id), key=lambda c: -sizes[c])
        same += [ClassFault("same", c, largest, int(sizes[c] + sizes[largest])) for c in rest]
    codes = labels[is_suspect] * class_count + suggested[is_suspect]
    blocks = [
        ClassFault("block", *divmod(int(code), class_count), int(count))
        for code, count in zip(*np.unique(codes, return_counts=True), strict=True)
        if count >= max(MIN_ROW_COUNT, MIN_BLOCK_SHARE * sizes[code // class_count])
    ]
    return [fault for kind in (same, blocks) for fault in sorted(kind, key=lambda f: -f.count)]
