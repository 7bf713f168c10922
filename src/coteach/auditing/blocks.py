"""Blocks of rows that carry one class's label, and match another's embedding.

If most of a class has one wrong label, the classifiers learn that label as the truth. Starting
them from the corrected blocks lets the audit find the other explanation.
"""

import numpy as np

from coteach.auditing.arrays import sum_by_label
from coteach.auditing.class_faults import MIN_BLOCK_SHARE
from coteach.auditing.matrix import Matrix
from coteach.auditing.zero_shot import ZeroShot

MIN_BLOCK_SIZE, MIN_CLASS_SIZE = 5, 3
# From the class that a block matches, at 0, to the class of its label, at 1. Misfiled blocks lie
# under 0.25, and rows that a vague name only confuses lie over 0.4.
MAX_POSITION = 0.25


def correct_blocks(classifier: ZeroShot, scaled: Matrix, labels: np.ndarray) -> np.ndarray:
    """Return `labels`, with each block moved to the class that its features are those of."""
    class_count = len(classifier.intercept)
    # Without the intercept, which depends on the labels' frequencies.
    predicted = (classifier.compute_logits(scaled) - classifier.intercept).argmax(1)
    codes = np.where(labels >= 0, labels * class_count + predicted, -1)
    cells, cell_ids, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    given, matched = np.divmod(cells, class_count)
    is_core = (given == matched) & (sizes >= MIN_CLASS_SIZE)
    cores = np.full(class_count, -1)  # by class: the cell of its rows that match it
    cores[given[is_core]] = np.flatnonzero(is_core)
    is_block = (cells >= 0) & (given != matched) & (cores[given] >= 0) & (cores[matched] >= 0)
    is_block &= sizes >= np.maximum(MIN_BLOCK_SIZE, MIN_BLOCK_SHARE * sizes[cores[matched]])
    is_used = is_block | is_core
    ids = np.where(is_used, np.cumsum(is_used) - 1, -1)
    means = sum_by_label(scaled, ids[cell_ids], int(is_used.sum())) / sizes[is_used, None]
    origins = means[ids[cores[matched[is_block]]]]
    axes = means[ids[cores[given[is_block]]]] - origins
    offsets = ((means[ids[is_block]] - origins) * axes).sum(1)
    is_block[is_block] = offsets < MAX_POSITION * (axes**2).sum(1)
    # Blocks in both directions may be two labels for one class, which the names split at random.
    is_block &= ~np.isin(matched * class_count + given, cells[is_block])
    return np.where(is_block[cell_ids], predicted, labels)
