"""Updates of the posterior from several votes on one image.

People's mistakes on one image are far from independent, so multiplying a likelihood for each vote
would make three equal votes look certain. Instead EM estimates the distribution of vote splits when
the majority is right, when the runner-up is, and when neither is.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from coteach.auditing.arrays import MIN_PROBABILITY, softmax, sum_by_label

EM_STEP_COUNT = 20
PRIOR_IMAGES = 10  # pseudo-observations from `_PRIOR`, in case few images have several votes
LEVEL_COUNT = 4  # unanimous, then by the majority's share: over three quarters, over half, the rest
# P(level | majority right), then P(runner-up right or neither right, level | majority wrong)
_PRIOR = np.array([[0.7, 0.1, 0.1, 0.1], [0.0, 0.05, 0.25, 0.3], [0.15, 0.05, 0.1, 0.1]])


def apply_votes(posterior: np.ndarray, votes: Mapping[int, Sequence[int]], weight: float) -> None:
    """Update, in place, a `posterior` that was computed from each row's majority label."""
    tallies = {row: Counter(cast).most_common(2) for row, cast in votes.items() if len(cast) > 1}
    if not tallies:
        return
    rows, class_count = np.array(list(tallies)), posterior.shape[1]
    first, second = (np.array([tally[n][0] for tally in tallies.values()]) for n in (0, -1))
    share = np.array([tally[0][1] / len(votes[row]) for row, tally in tallies.items()])
    level, is_split = np.digitize(share, [1 - 1e-9, 0.75, 0.5], right=True), first != second

    # A runner-up that is not the truth is as probable as its co-occurrence with that majority.
    co_occurrence = np.ones((class_count, class_count), np.float32) - np.eye(
        class_count, dtype=np.float32
    )
    np.add.at(co_occurrence, (first[is_split], second[is_split]), 1)
    chance_agreement = np.where(
        is_split, co_occurrence[first, second] / co_occurrence.sum(1)[first], 1
    )

    prior = np.stack([posterior[rows, first], posterior[rows, second] * is_split], axis=1)
    prior = np.column_stack([prior, np.maximum(1 - prior.sum(1), 0)])  # (N, 3) outcomes
    level_probabilities = _PRIOR
    for _ in range(EM_STEP_COUNT):
        factors = level_probabilities[:, level].T * np.column_stack(
            [chance_agreement, np.ones(len(rows)), chance_agreement]
        )
        factors /= (prior * factors).sum(1, keepdims=True) + 1e-30
        counts = np.stack(
            [
                np.bincount(level, posterior_part, LEVEL_COUNT)
                for posterior_part in (prior * factors).T
            ]
        )
        counts += PRIOR_IMAGES * _PRIOR
        level_probabilities = counts / np.array([counts[0].sum(), *[counts[1:].sum()] * 2])[:, None]

    factors, indices = factors**weight, np.arange(len(rows))
    updated = posterior[rows] * factors[:, 2:]
    updated[indices, second] = posterior[rows, second] * factors[:, 1]
    updated[indices, first] = posterior[rows, first] * factors[:, 0]
    posterior[rows] = updated / updated.sum(1, keepdims=True)


def reconcile_copies(
    posterior: np.ndarray, pred_probs: np.ndarray, labels: np.ndarray, copies: np.ndarray
) -> None:
    """Average, in place, the log posteriors within each set of `copies` whose labels differ. Do
    nothing if the classifier reproduces the labels of most such sets, since their classes then
    differ."""
    rows = np.flatnonzero(labels >= 0)
    sets, set_count = copies[rows], copies.max() + 1
    pairs = np.unique(sets * posterior.shape[1] + labels[rows])
    is_conflict = np.bincount(pairs // posterior.shape[1], minlength=set_count) > 1
    is_missed = np.bincount(sets, pred_probs[rows].argmax(1) != labels[rows], set_count) > 0
    if (is_conflict & is_missed).sum() <= is_conflict.sum() / 2:
        return  # Close images are of different classes here, as before and after a defect.
    rows = rows[is_conflict[sets]]
    _, sets, sizes = np.unique(copies[rows], return_inverse=True, return_counts=True)
    log_sums = sum_by_label(np.log(posterior[rows] + MIN_PROBABILITY), sets, len(sizes))
    posterior[rows] = softmax(log_sums / sizes[:, None])[sets]
