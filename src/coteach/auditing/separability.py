"""The evidence that the features predict the labels: overall, and within each pair of classes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import (
    encode_one_hot,
    normalise_norms,
    normalise_rows,
    softmax,
    sum_by_label,
)

MIN_ROW_COUNT = 10  # A smaller class is not tested against another.
Z_SCORE_RANGE = 2.75, 3.75  # over which the evidence weight rises from 0 to 1
# On few rows, noise keeps distinct classes under that range. A pair then needs only this
# correlation between its scores and its labels.
MIN_CORRELATION = 0.22
SYNONYM_RANGE = 0.5, 0.7  # of two names' cosine: "cat" and "dog" have 0.3, "cat" and "kitten" 0.7


class ConfusedPair(NamedTuple):
    """Two classes that the features barely tell apart. Field names are stored keys."""

    first: int
    second: int
    evidence_weight: float  # from 0 to 1, that they are distinct in the features


def compute_z_score(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the z-score of the rows' scores for their own labels, against shuffled labels. A few
    well-recognised rows of a rare class can make it significant."""
    shares = np.bincount(labels, minlength=scores.shape[1]) / len(labels)
    centred = scores - scores.mean(0, dtype=float)
    variance = (centred**2 @ shares - (centred @ shares) ** 2).sum()
    return float(
        centred[np.arange(len(labels)), labels].sum() / np.sqrt(max(variance, 1e-8 * len(labels)))
    )


def weigh_evidence(
    logits: Iterable[np.ndarray], labels: np.ndarray, rows_per_scene: float
) -> float:
    """Return the weight, from 0 to 1, of the best evidence in `logits` that they predict `labels`.
    The weight starts at a lower z-score beside a dominant label, since the others have few rows."""
    z_score = max(compute_z_score(softmax(part), labels) for part in logits) / rows_per_scene**0.5
    balance = min(1, 2 * (1 - np.bincount(labels).max() / len(labels)))
    low, high = Z_SCORE_RANGE
    return float(np.interp(z_score, [low * balance, high], [0, 1]) if balance else 0)


def find_confused_pairs(
    pred_probs: np.ndarray, labels: np.ndarray, name_vectors: np.ndarray | None
) -> list[ConfusedPair]:
    """Return the pairs of classes that are recognised together, but not clearly told apart by
    `pred_probs`. Classes whose names are trusted and are no synonyms are distinct: `name_vectors`
    is (classes, width), centred, with zeros for a name that is not trusted."""
    class_count = pred_probs.shape[1]
    confusions = sum_by_label(
        encode_one_hot(pred_probs.argmax(1), class_count), labels, class_count
    )
    sizes = confusions.sum(1, keepdims=True)
    is_covered = (confusions + confusions.diagonal()[:, None] > sizes / 2) & (
        sizes >= MIN_ROW_COUNT
    )
    is_confused = confusions > sizes / 4
    links = np.triu(is_covered & is_covered.T & (is_confused | is_confused.T), 1)
    pairs = []
    for first, second in np.argwhere(links).tolist() if class_count > 2 else ():
        rows = np.flatnonzero((labels == first) | (labels == second))
        cells, is_second = np.ix_(rows, [first, second]), (labels[rows] == second) * 1
        z_score = compute_z_score(normalise_rows(pred_probs[cells]), is_second)
        offset = max(sum(Z_SCORE_RANGE) / 2 - MIN_CORRELATION * len(rows) ** 0.5, 0)
        weight = float(np.interp(z_score + offset, Z_SCORE_RANGE, [0, 1]))
        if name_vectors is not None and name_vectors[[first, second]].any(1).all():
            cosine = np.dot(*normalise_norms(name_vectors[[first, second]]))
            weight = max(weight, float(np.interp(cosine, SYNONYM_RANGE, [1, 0])))
        if weight < 1:
            pairs.append(ConfusedPair(first, second, weight))
    return pairs


def discount_pairs(
    posterior: np.ndarray, given: np.ndarray, pairs: Sequence[ConfusedPair]
) -> np.ndarray:
    """Return `posterior` with the unsupported probability of each pair's other class moved to the
    given label."""
    result = posterior.copy(order="K") if pairs else posterior
    for first, second, weight in pairs:
        for label, other in ((first, second), (second, first)):
            rows = np.flatnonzero(given == label)
            result[rows, label] += (1 - weight) * result[rows, other]
            result[rows, other] *= weight
    return result


def estimate_unknown_rate(given: np.ndarray, pairs: Sequence[ConfusedPair]) -> float:
    """Return the share of labels that would be wrong if they were shuffled within each pair."""
    class_count = 1 + max((pair.second for pair in pairs), default=0)
    sizes: list[int] = np.bincount(given[given >= 0], minlength=class_count).tolist()
    counts = (
        (1 - weight) * 2 * sizes[first] * sizes[second] / max(sizes[first] + sizes[second], 1)
        for first, second, weight in pairs
    )
    return float(sum(counts) / max(sum(sizes), 1))
