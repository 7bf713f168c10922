"""Stepwise selection of blocks of features, by their held-out fit to the given labels.

Wrong labels lower the fit of every candidate alike, so the ranking needs no clean ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import compute_similarity, encode_one_hot, map_parallel
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.folds import FOLD_COUNT, assign_folds
from coteach.auditing.index import FeatureIndex
from coteach.auditing.ridge import predict_held_out_folds
from coteach.auditing.scaling import fit_scaling

MAX_BLOCK_COUNT = 4  # The audit's time grows with the width.
# The threshold on a step's gain, paired by sample. A smaller gain may only fit the label noise.
MIN_Z_SCORE = 4


def select_blocks(
    blocks: Sequence[np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    min_z_score: float = MIN_Z_SCORE,
) -> list[int]:
    """Return the indices of the selected blocks. Starting from the first, one is added or removed
    at a time while the gain exceeds `min_z_score`."""
    fit, selected = _HeldOutFit(blocks, labels, groups), frozenset([0])
    while True:
        steps = [selected ^ {index} for index in range(len(blocks))]
        steps = [step for step in steps if 0 < len(step) <= MAX_BLOCK_COUNT]
        best = fit.choose_best(selected, steps, min_z_score)
        if best == selected:
            return sorted(selected)
        selected = best


class Correction(NamedTuple):
    auditor: LabelAuditor
    labels: np.ndarray  # the likeliest classes, or the given ones if that leaves a single class
    error_rate: float  # of the held-out predictions, against the likeliest classes


def correct_labels(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Correction:
    """Audit a sample, whose rows may all be in one group, and return its corrected labels."""
    has_groups = len(np.unique(groups)) > 1
    auditor = LabelAuditor().fit(features, labels, groups=groups if has_groups else None)
    likeliest = auditor.classes_[auditor.posterior_.argmax(1)]
    error_rate = float(np.mean(auditor.held_out_predicted_ != likeliest))
    return Correction(auditor, likeliest if np.ptp(likeliest) else labels, error_rate)


def measure_gain(
    features: np.ndarray, added: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> float:
    """Return how much the block `added` improves the held-out fit, in standard errors."""
    fit = _HeldOutFit([features, added], labels, groups)
    before, after = map_parallel(fit.compute_errors, [frozenset([0]), frozenset([0, 1])])
    return _compute_z_score(before - after)


def _compute_z_score(gains: np.ndarray) -> float:
    return float(gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-12))


class _HeldOutFit:
    """Compares sets of indices into `blocks`, all on the same folds."""

    def __init__(
        self, blocks: Sequence[np.ndarray], labels: np.ndarray, groups: np.ndarray
    ) -> None:
        scaled = [fit_scaling(block).transform(block) for block in blocks]
        self.similarities = map_parallel(lambda block: compute_similarity(block, block), scaled)
        groups = FeatureIndex.build(blocks[0]).find_groups(labels, groups)
        self.folds = assign_folds(labels, groups, FOLD_COUNT, 0)
        self.targets = encode_one_hot(labels, labels.max() + 1)
        self.targets -= self.targets.mean(0)

    def choose_best(
        self, current: frozenset[int], alternatives: Sequence[frozenset[int]], min_z_score: float
    ) -> frozenset[int]:
        """Return the best alternative whose gain exceeds `min_z_score`, or else `current`."""
        baseline, *errors = map_parallel(self.compute_errors, [current, *alternatives])
        mean_gains = {current: 0.0}
        for alternative, error in zip(alternatives, errors, strict=True):
            gains = baseline - error
            if _compute_z_score(gains) > min_z_score:
                mean_gains[alternative] = gains.mean()
        return max(mean_gains, key=mean_gains.__getitem__)

    def compute_errors(self, indices: frozenset[int]) -> np.ndarray:
        kernel = np.exp(np.mean([self.similarities[index] for index in sorted(indices)], 0))
        targets = self.targets
        predicted = predict_held_out_folds(
            kernel, targets, self.folds, DEFAULT_CONFIG.ridge_penalty
        )
        # Rescale optimally, so that the penalty's shrinkage favours no candidate.
        predicted *= max(0, (predicted * targets).sum() / ((predicted**2).sum() + 1e-12))
        return np.asarray(((targets - predicted) ** 2).sum(1))
