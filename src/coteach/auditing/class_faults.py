"""Faults of whole classes: labels that the features cannot tell apart, and misfiled blocks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from coteach.auditing.separability import MIN_ROW_COUNT, ConfusedPair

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


def list_class_faults(
    labels: np.ndarray,
    suggested: np.ndarray,
    is_suspect: np.ndarray,
    pairs: Sequence[ConfusedPair],
    class_count: int,
) -> list[ClassFault]:
    """Return the faults with classes as indices, sorted by kind and then by descending count."""
    sizes = np.bincount(labels[labels >= 0], minlength=class_count)
    same = []
    for first, second, evidence_weight in pairs:
        if evidence_weight <= 0.5:
            label, other = (first, second) if sizes[first] < sizes[second] else (second, first)
            same.append(ClassFault("same", label, other, int(sizes[label] + sizes[other])))
    codes = labels[is_suspect] * class_count + suggested[is_suspect]
    blocks = [
        ClassFault("block", *divmod(int(code), class_count), int(count))
        for code, count in zip(*np.unique(codes, return_counts=True), strict=True)
        if count >= max(MIN_ROW_COUNT, MIN_BLOCK_SHARE * sizes[code // class_count])
    ]
    return [fault for kind in (same, blocks) for fault in sorted(kind, key=lambda f: -f.count)]
