"""A classifier made of class embeddings, such as those of the class names.

The labels decide only how far each embedding is trusted, so it is evidence against a mistake that
is made consistently.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from coteach.auditing.arrays import list_blocks, normalise_norms, softmax, sum_by_label, take_sample
from coteach.auditing.class_faults import MIN_ROW_COUNT
from coteach.auditing.index import FeatureIndex
from coteach.auditing.matrix import Matrix

LOGIT_SCALE = 100  # of a cosine, as such models are trained
MAX_SHARE = 0.5
# An unrelated word's alignment with a class is 0 ± 0.05. Trust grows from this to twice this.
CHANCE_ALIGNMENT = 0.1


@dataclass(frozen=True)
class ZeroShot:
    """An affine map of scaled features to logits. Field names are stored keys."""

    weights: np.ndarray
    intercept: np.ndarray
    share: float  # its prior share of the audit's blend

    def compute_logits(self, scaled: Matrix) -> np.ndarray:
        blocks = [scaled[block] @ self.weights for block in list_blocks(len(scaled))]
        return np.asarray(np.concatenate(blocks) + self.intercept)


def fit_zero_shot(
    index: FeatureIndex, embeddings: np.ndarray, labels: np.ndarray
) -> tuple[ZeroShot | None, dict[int, int]]:
    """Return the classifier, or None if no embedding describes its class; and the classes that
    match another's embedding, each with that other.

    `embeddings` has a row for each class, in the space of the unscaled features; zeros mean none.
    """
    sizes = np.bincount(labels[labels >= 0], minlength=len(embeddings))
    has_embedding, scaling = embeddings.any(1), index.scaling
    if (is_known := has_embedding & (sizes > 0)).sum() < 2:
        return None, {}
    embeddings = normalise_norms(embeddings.astype(np.float32))
    mean, deviation = (part * embeddings.any(0) for part in (scaling.mean, scaling.deviation))
    means = deviation * sum_by_label(index.scaled, labels, len(sizes)) / sizes.clip(1)[:, None]
    centred = has_embedding[:, None] * (embeddings - embeddings[is_known].mean(0))
    alignments = normalise_norms(means - means[is_known].mean(0)) @ normalise_norms(centred).T
    matches = _match_classes(alignments, is_known & (sizes >= MIN_ROW_COUNT))

    # A small class's mean is inexact, so it shares the trust in the other embeddings.
    own, sizes_known = alignments.diagonal(), sizes * is_known
    overall = own @ sizes_known / sizes_known.sum()
    shrunk = (sizes * own + MIN_ROW_COUNT * overall) / (sizes + MIN_ROW_COUNT)
    trust = has_embedding * np.clip(shrunk / CHANCE_ALIGNMENT - 1, 0, 1)
    trust[list(matches)] = 0
    if not trust.any():
        return None, matches
    weights = centred.T * trust * LOGIT_SCALE / np.linalg.norm(np.r_[mean, deviation])
    weights, intercept = (deviation[:, None] * weights).astype("f"), mean @ weights
    offsets = _match_frequencies(take_sample(index.scaled) @ weights + intercept, sizes)
    # Mistakes distort the labels' frequencies, so a trusted embedding keeps half of its own bias.
    intercept += offsets * (1 - trust / 2)
    return ZeroShot(weights, intercept.astype("f"), MAX_SHARE * float(trust.mean())), matches


def _match_classes(alignments: np.ndarray, is_eligible: np.ndarray) -> dict[int, int]:
    """Assign each class one embedding, and return those that clearly prefer that of a class which
    does so too. So a general name, which also fits the classes near its own, is not reported."""
    classes = np.flatnonzero(is_eligible)
    others = classes[linear_sum_assignment(alignments[np.ix_(classes, classes)], maximize=True)[1]]
    baseline = np.maximum(alignments[classes, classes], CHANCE_ALIGNMENT)
    is_clear = alignments[classes, others] > baseline + CHANCE_ALIGNMENT
    for _ in range(is_clear.sum()):  # Only whole cycles remain.
        is_clear &= np.isin(others, classes[is_clear])
    return dict(zip(classes[is_clear].tolist(), others[is_clear].tolist(), strict=True))


def _match_frequencies(logits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the offsets under which the mean prediction has the labels' frequencies, less their
    logarithm: the other classifiers already account for it."""
    expected, offsets = (sizes + 0.5) / (sizes + 0.5).sum(), np.zeros(len(sizes))
    for _ in range(30):
        offsets += np.log(expected / softmax(logits + offsets).mean(0))
    offsets -= np.log(expected)
    return offsets - offsets @ expected
