"""Stratified splits that never divide a group."""

import numpy as np

from coteach.auditing.arrays import rank_by_appearance

FOLD_COUNT = 5


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold. Groups are shuffled, sorted by class and assigned round-robin,
    because scikit-learn's StratifiedGroupKFold is too slow with as many groups as rows."""
    labels, groups = rank_by_appearance(labels), rank_by_appearance(groups)
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), labels[first]))
    folds = np.empty(len(first), np.int64)
    folds[order] = np.arange(len(first)) % fold_count
    return folds[inverse]


def select_holdout(labels: np.ndarray, groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Return a mask of about `share` of the rows, which leaves every class most of its rows."""
    if share == 0:
        return np.zeros(len(labels), bool)
    folds = assign_folds(labels, groups, 100, seed)
    is_held = np.floor((folds + 1) * share) > np.floor(folds * share)
    counts = np.bincount(labels)
    held_counts = np.bincount(labels[is_held], minlength=len(counts))
    is_depleted = (2 * held_counts > counts + counts // 4) | (counts < 3)
    is_needed: np.ndarray = np.isin(groups, groups[is_depleted[labels]])
    return is_held & ~is_needed
