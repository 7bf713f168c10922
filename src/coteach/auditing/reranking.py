"""The odds that each label is wrong, updated from the verdicts on similar images.

For each label, a Gaussian process over compact embeddings adds to the audit's log odds. A verdict
that the audit expected changes little; a surprising one moves the images that resemble it.
"""

import numpy as np
from scipy import special

EMBEDDING_WIDTH = 32
# The kernel: a variance for the whole label, and (variance, cosine distance) at two ranges.
LABEL_VARIANCE, KERNEL_TERMS = 0.3, ((1.5, 0.3), (8.0, 0.08))
MIN_SUGGESTION_SIMILARITY = 0.85  # from which a correction is suggested for another image
# These bound the cost of an update: a label's newest verdicts, and the rows that they can move.
MAX_VERDICTS, CANDIDATE_COUNT, NEIGHBOUR_COUNT, MAX_SEARCHED_VERDICTS = 192, 1000, 48, 32
NEWTON_STEPS = 12


class Reranker:
    """Updates the audit's ranking during a review.

    Attributes:
        log_odds: The log odds that each label is wrong, given the verdicts so far.
        suggested: The class to which a very similar image was corrected; −1 for none.
    """

    def __init__(
        self, p_wrong: np.ndarray, labels: np.ndarray, embeddings: np.ndarray | None
    ) -> None:
        """Without `embeddings`, verdicts only move each label as a whole."""
        self.prior = special.logit(np.nan_to_num(p_wrong).clip(1e-9, 1 - 1e-7)).astype(np.float32)
        self.labels, self.embeddings = labels, embeddings
        self.log_odds, self.suggested = self.prior.copy(), np.full(len(labels), -1, np.int32)
        self._members: dict[int, np.ndarray] = {}
        self._neighbours: dict[int, np.ndarray] = {}
        self._verdicts: dict[int, list[tuple[int, int]]] = {}

    def update(self, reviewed: dict[int, int]) -> None:
        """Recompute the attributes from `reviewed`, which is every verdict so far, oldest first:
        the true class by row, or a negative number for an image of no class."""
        by_label: dict[int, list[tuple[int, int]]] = {label: [] for label in self._verdicts}
        labels = self.labels[list(reviewed)].tolist()
        for label, verdict in zip(labels, reviewed.items(), strict=True):
            by_label.setdefault(label, []).append(verdict)
        for label, verdicts in by_label.items():
            if label >= 0 and verdicts != self._verdicts.get(label):
                self._fit_label(label, verdicts[-MAX_VERDICTS:])
        self._verdicts = by_label

    def _fit_label(self, label: int, verdicts: list[tuple[int, int]]) -> None:
        if label not in self._members:
            members = np.flatnonzero(self.labels == label)
            self._members[label] = members[np.argsort(-self.prior[members], kind="stable")]
        members = self._members[label]
        self.log_odds[members], self.suggested[members] = self.prior[members], -1
        if not verdicts:
            return
        rows, true = np.array(verdicts).T
        is_wrong = true != label
        kernel = LABEL_VARIANCE + _compute_kernel(self._compute_similarity(rows, rows))
        weights = _find_mode(kernel, self.prior[rows], is_wrong)
        self.log_odds[members] += LABEL_VARIANCE * weights.sum()
        # The audit already ranks the nearest neighbours of a mistake that it expected.
        surprising = rows[np.argsort(-weights)[: min(MAX_SEARCHED_VERDICTS, (weights > 0.1).sum())]]
        neighbours = [self._find_neighbours(row, members) for row in surprising.tolist()]
        candidates = np.unique(
            np.concatenate([members[: CANDIDATE_COUNT + len(rows)], *neighbours])
        )
        similarity = self._compute_similarity(candidates, rows)
        self.log_odds[candidates] += _compute_kernel(similarity) @ weights
        nearest = similarity.argmax(1)
        is_similar = (similarity.max(1) >= MIN_SUGGESTION_SIMILARITY) & is_wrong[nearest]
        self.suggested[candidates[is_similar]] = np.maximum(true[nearest[is_similar]], -1)

    def _find_neighbours(self, row: int, members: np.ndarray) -> np.ndarray:
        if row not in self._neighbours:
            distances = -self._compute_similarity(members, np.array([row]))[:, 0]
            count = min(NEIGHBOUR_COUNT, len(members))
            self._neighbours[row] = members[np.argpartition(distances, count - 1)[:count]]
        return self._neighbours[row]

    def _compute_similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if self.embeddings is None:
            return np.where(first[:, None] == second, np.float32(1), np.float32(-1))
        left, right = (self.embeddings.take(rows, 0).astype("f") for rows in (first, second))
        return np.asarray(left @ (right.T / 127**2))


def _compute_kernel(similarity: np.ndarray) -> np.ndarray:
    return np.sum([v * np.exp((similarity - 1) / scale) for v, scale in KERNEL_TERMS], 0)


def _find_mode(kernel: np.ndarray, prior: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    """Return the kernel weights at the posterior's mode. Newton's steps are bounded, because a full
    one overshoots where the prior is saturated."""
    weights, identity = np.zeros(len(prior)), np.eye(len(prior))
    for _ in range(NEWTON_STEPS):
        p_wrong = special.expit(prior + kernel @ weights)
        curvature = identity + (p_wrong * (1 - p_wrong))[:, None] * kernel
        step = np.linalg.solve(curvature, is_wrong - p_wrong - weights)
        largest_change = np.abs(kernel @ step).max()
        weights += step / max(1, largest_change / 3)
        if largest_change < 0.05:
            break
    return weights.astype(np.float32)
