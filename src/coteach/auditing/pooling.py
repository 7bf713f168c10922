"""Three hypotheses about the labels, pooled by how much the classes overlap.

Where classes overlap, the labels alone cannot tell a label error from a classifier error. The plain
hypothesis attributes the most disagreement to the classifier, the dependent one attributes the most
to the labels, and the independent one lies between.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy import special

from coteach.auditing.arrays import join_by_label, split_by_label, sum_by_label
from coteach.auditing.calibration import find_shift
from coteach.auditing.config import AuditConfig
from coteach.auditing.separability import ConfusedPair, discount_pairs, estimate_unknown_rate
from coteach.auditing.spot_check import Interval


class Posteriors(NamedTuple):
    plain: np.ndarray
    independent: np.ndarray
    dependent: np.ndarray


class Evidence(NamedTuple):
    """What the held-out predictions of the given labels support."""

    weight: float  # from 0 to 1, that the features predict the labels at all
    confused_pairs: tuple[ConfusedPair, ...]
    dependence_log_odds: float  # for the dependent hypothesis, against the independent one
    overlaps: np.ndarray  # by row, under the dependent hypothesis
    scene_count: int


class Pooling(msgspec.Struct, frozen=True):
    dependent_weight: float
    plain_weights: np.ndarray  # by label, and a last for no label
    shift: float  # of every label's log odds
    reliabilities: np.ndarray  # by label
    # The probability that the features predict the labels at all. `name` is the stored key.
    evidence_weight: float = msgspec.field(default=1.0, name="credence")
    confused_pairs: tuple[ConfusedPair, ...] = ()

    def compute_posterior(self, posteriors: Posteriors, given: np.ndarray) -> np.ndarray:
        log_odds, others = self.pool_log_odds(posteriors, given)
        posterior = join_by_label(self.evidence_weight * special.expit(log_odds), others, given)
        return discount_pairs(posterior, given, self.confused_pairs)

    def pool_log_odds(
        self, posteriors: Posteriors, given: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pooled equivalent of `split_by_label`. Log odds are averaged so that the plain
        hypothesis, which may find few mistakes, still ranks the suspects."""
        weights, weight = self.plain_weights[given], np.float32(self.dependent_weight)
        mixed = weight * posteriors.dependent + (1 - weight) * posteriors.independent
        log_odds, others = split_by_label(mixed, given)
        plain_log_odds, plain_others = split_by_label(posteriors.plain, given)
        others += weights[:, None] * (plain_others - others)
        return log_odds + weights * (plain_log_odds - log_odds) + np.float32(self.shift), others


def compute_overlaps(pred_probs: np.ndarray) -> np.ndarray:
    """Return, for each row, the probability that two draws from its prediction differ."""
    return np.asarray(1 - np.einsum("nc,nc->n", pred_probs, pred_probs))


def fit_pooling(
    posteriors: Posteriors, given: np.ndarray, evidence: Evidence, config: AuditConfig
) -> tuple[Pooling, Interval]:
    """Return the pooling and the noise rate."""
    rows = np.flatnonzero(given >= 0)
    labels, overlaps, row_count = given[rows], evidence.overlaps[rows], max(len(rows), 1)
    plain, independent, dependent = (1 - posterior[rows, labels] for posterior in posteriors)
    overlap = float(overlaps.sum() / row_count)
    # On clean labels, the dependent hypothesis finds noise that grows with the cube of the overlap.
    excess_rate = max((dependent - independent).sum() / row_count, 1e-9)
    log_odds = evidence.dependence_log_odds + config.dependence_log_odds
    dependence = float(special.expit(log_odds))
    weight = special.expit(log_odds - config.overlap_discount * overlap**3 / excess_rate)
    reliabilities = _estimate_reliabilities(posteriors.dependent, given, overlaps, config)
    plain_weights = np.maximum(np.r_[1 - reliabilities, 0], config.min_plain_weight).astype("f")
    pooling = Pooling(
        dependent_weight=float(weight),
        plain_weights=plain_weights,
        shift=0.0,
        reliabilities=evidence.weight * reliabilities,
        evidence_weight=evidence.weight,
        confused_pairs=evidence.confused_pairs,
    )
    mixed = independent + weight * (dependent - independent)
    unknown = np.maximum(plain, config.default_noise_rate)
    rate = float((unknown + reliabilities[labels] * (mixed - unknown)).sum() / row_count)
    shift = find_shift(pooling.pool_log_odds(posteriors, given)[0][rows], rate)
    pooling = msgspec.structs.replace(pooling, shift=shift)

    # The margins are calibrated on `benchmarks/generator.py`.
    count, margin = evidence.scene_count, config.overlap_margin * overlap
    sampling_error = 1.65 * ((rate * (1 - rate) + 1 / count) / count) ** 0.5
    low = rate - np.clip(rate - plain.sum() / row_count, 0, margin) - sampling_error
    # The dependent hypothesis's further mistakes, as far as the evidence does not exclude them.
    open_share = max(dependence, 1 - reliabilities[labels].sum() / row_count)
    excess_rate = max(dependent.sum() / row_count - rate, 0)
    high = rate + open_share * excess_rate + dependence * margin + sampling_error
    estimate = rate
    if evidence.weight < 1 or evidence.confused_pairs:
        p_wrong = 1 - pooling.compute_posterior(posteriors, given)[rows, labels]
        estimate = float(p_wrong.sum(dtype=float) / row_count)
        high += max(estimate_unknown_rate(given, evidence.confused_pairs) - (rate - estimate), 0)
        high += (1 - evidence.weight) * max(1 - 1 / len(reliabilities) - high, 0)
    return pooling, Interval(estimate, float(max(low + estimate - rate, 0)), float(min(high, 1)))


def _estimate_reliabilities(
    posterior: np.ndarray, given: np.ndarray, overlaps: np.ndarray, config: AuditConfig
) -> np.ndarray:
    """Return each label's reliability, from 0 to 1. It is low where the classes overlap and their
    confusions are symmetric, as on an ordinal scale, or where the overlap alone is extreme."""
    class_count, labels = posterior.shape[1], given[given >= 0]
    counts = sum_by_label(posterior, given, class_count).astype(float)
    correct_counts = counts.diagonal() + 1
    np.fill_diagonal(counts, 0)
    odds_ratios = np.minimum(counts * counts.T / np.outer(correct_counts, correct_counts), 1)
    confusions, mistakes = (counts * odds_ratios).sum(1), counts.sum(1) + 1e-9
    sums, sizes = (np.bincount(labels, weights, class_count) for weights in (overlaps, None))

    def compute_ambiguity(overlap: Any, odds_ratio: Any) -> np.ndarray:
        return np.asarray(overlap**2 * (odds_ratio + (overlap / (1 - 1 / class_count)) ** 6))

    by_class = compute_ambiguity(sums / sizes.clip(1), confusions / mistakes)
    overall = compute_ambiguity(sums.sum() / max(sizes.sum(), 1), confusions.sum() / mistakes.sum())
    # One class's estimate is noisy, so it can only raise the overall one, to their geometric mean.
    return np.asarray(
        1 / (1 + (np.maximum(by_class, overall) * overall / config.max_ambiguity**2) ** 4)
    )
