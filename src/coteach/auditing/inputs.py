"""Validation and conversion of the auditor's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coteach.auditing.annotators import Annotations
from coteach.auditing.arrays import list_blocks, take_sample
from coteach.auditing.em import ObservedLabels
from coteach.errors import CoteachError, format_names

MAX_MAGNITUDE = 1e30


def convert_matrix(values: Any, name: str, row_count: int | None, width: int | None) -> np.ndarray:
    if values is None:
        raise CoteachError(f"{name} must be given")
    try:
        matrix = np.asarray(values)
        matrix = matrix if matrix.dtype.kind == "f" else matrix.astype(float)
    except (TypeError, ValueError) as error:
        raise CoteachError(f"{name} must be a dense matrix of numbers") from error
    expected = zip(matrix.shape, (row_count, width), strict=False)
    if matrix.ndim != 2 or not matrix.size or any(n not in (None, size) for size, n in expected):
        shape = f"({row_count or 'rows'}, {width or 'columns'})"
        raise CoteachError(f"{name} must have the shape {shape}, not {matrix.shape}")
    if not all(np.isfinite(matrix[block]).all() for block in list_blocks(len(matrix))):
        raise CoteachError(f"{name} has NaN or infinite values")
    return matrix


def find_offset(features: np.ndarray) -> np.ndarray | None:
    """Return the column medians of float64 `features`, or else None. They are subtracted first,
    because float32 would lose a column's variation under a large offset."""
    return np.asarray(np.median(take_sample(features), 0)) if features.dtype == float else None


def remove_offset(features: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    if offset is None:
        return features
    if np.abs(centred := features - offset).max() > MAX_MAGNITUDE:
        raise CoteachError(f"features has values that differ by more than {MAX_MAGNITUDE:g}")
    return np.asarray(centred)


def convert_reviews(
    labels: np.ndarray, classes: np.ndarray, trusted: Any, original_labels: Any
) -> ObservedLabels:
    given = (
        labels
        if original_labels is None
        else encode_labels(original_labels, classes, "original_labels")[0]
    )
    trusted = np.zeros(len(labels), bool) if trusted is None else np.asarray(trusted, bool)
    for name, values in (("original_labels", given), ("trusted", trusted)):
        if values.shape != labels.shape:
            raise CoteachError(f"{name} has {values.size} values for {len(labels)} rows")
    return ObservedLabels(np.where(trusted, given, labels), np.where(trusted, labels, -1))


def check_votes(votes: Mapping[int, Sequence[int]], row_count: int, class_count: int) -> None:
    for row, cast in votes.items():
        if not (0 <= row < row_count and all(0 <= label < class_count for label in cast)):
            raise CoteachError(
                f"votes must map row positions to class indices, not {row} to {cast}"
            )


def convert_probabilities(values: Any, row_count: int | None, class_count: int) -> np.ndarray:
    matrix = convert_matrix(values, "probabilities", row_count, class_count).astype(np.float32)
    if matrix.min() < 0 or np.abs(matrix.sum(1) - 1).max() > 0.02:
        raise CoteachError("each row of probabilities must be non-negative and sum to 1")
    return matrix


def encode_labels(labels: Any, classes: Any, name: str = "labels") -> tuple[np.ndarray, np.ndarray]:
    """Return the class indices and the classes, which default to the sorted labels. None, NaN, the
    empty string and −1 become −1, unless they are among `classes`."""
    if np.ndim(labels) != 1:
        raise CoteachError(f"{name} must have one dimension, not the shape {np.shape(labels)}")
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    distinct = dict.fromkeys(value for value in dict.fromkeys(values) if not _is_missing(value))
    if classes is None:
        try:
            classes = sorted(distinct)
        except TypeError as error:
            raise CoteachError(f"{name} mixes text and numbers") from error
    classes = np.asarray(classes)
    indices = {value: index for index, value in enumerate(classes.tolist())}
    if unknown := [str(value) for value in distinct if value not in indices]:
        raise CoteachError(f"{name} has values that are not classes: {format_names(unknown)}")
    return np.array([indices.get(value, -1) for value in values], np.int64), np.array(list(indices))


def encode_groups(groups: Any, name: str) -> np.ndarray:
    """Return an id for each row. A row with a missing value is a group of its own."""
    first: dict[Any, int] = {}
    values = groups.tolist() if hasattr(groups, "tolist") else groups
    ids = np.array([n if _is_missing(v) else first.setdefault(v, n) for n, v in enumerate(values)])
    if not ids.any():
        raise CoteachError(
            f"{name} has one value, so no label can be checked against another group"
        )
    return ids


def convert_annotations(
    votes: Sequence[tuple[int, Any, Any]], classes: np.ndarray, row_count: int
) -> Annotations | None:
    labels = encode_labels(np.array([vote[2] for vote in votes], object), classes, "annotations")[0]
    if any(not 0 <= vote[0] < row_count for vote in votes):
        raise CoteachError(f"annotations must have row positions from 0 to {row_count - 1}")
    cast = [
        (*vote[:2], label) for vote, label in zip(votes, labels.tolist(), strict=True) if label >= 0
    ]
    return Annotations.collect(cast) if cast else None


def _is_missing(value: Any) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    # pandas's NA compares as neither true nor false.
    return value is None or (value == value) is not True or value in ("", -1)
