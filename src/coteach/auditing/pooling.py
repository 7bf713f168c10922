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
from coteach.auditing.spot_check import Interval


class Posteriors(NamedTuple):
    plain: np.ndarray
    independent: np.ndarray
    dependent: np.ndarray


class Pooling(msgspec.Struct, frozen=True):
    dependent_weight: float
    plain_weights: np.ndarray  # by label, and a last for no label
    shift: float  # of every label's log odds
    reliabilities: np.ndarray  # by label
    # The probability that the features predict the labels at all. `name` is the stored key.
    evidence_weight: float = msgspec.field(default=1.0, name="credence")

    def compute_posterior(self, posteriors: Posteriors, given: np.ndarray) -> np.ndarray:
        log_odds, others = self.pool_log_odds(posteriors, given)
        return join_by_label(self.evidence_weight * special.expit(log_odds), others, given)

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
    posteriors: Posteriors,
    pred_probs: np.ndarray,
    given: np.ndarray,
    is_dependence_likelier: bool,
    config: AuditConfig,
) -> tuple[Pooling, Interval]:
    """Return the pooling and the noise rate. `pred_probs` are those of the dependent hypothesis."""
    rows = np.flatnonzero(given >= 0)
    labels, row_count = given[rows], max(len(rows), 1)
    plain, independent, dependent = (1 - posterior[rows, labels] for posterior in posteriors)
    overlaps = compute_overlaps(pred_probs)[rows]
    # On clean labels, the noise that a hypothesis finds grows with the square of the overlap.
    spurious_rate = float(overlaps.sum() / row_count) ** 2
    spurious_share = min(1, spurious_rate / max(independent.sum() / row_count, 1e-9))
    excess_rate = max((dependent - independent).sum() / row_count, 1e-9)
    dependent_weight = max(
        1 - config.overlap_discount * spurious_rate / excess_rate,
        1 - spurious_share if is_dependence_likelier else 0,
    )
    reliabilities = _estimate_reliabilities(posteriors.dependent, given, overlaps, config)
    plain_weights = np.maximum(
        np.r_[1 - reliabilities, 0.0], max(config.min_plain_weight, spurious_share**2)
    )
    pooling = Pooling(float(dependent_weight), plain_weights.astype("f"), 0.0, reliabilities)

    mixed = independent + dependent_weight * (dependent - independent)
    unknown = np.maximum(plain, config.default_noise_rate)
    rate = float((unknown + reliabilities[labels] * (mixed - unknown)).sum() / row_count)
    rate = max(
        rate, spurious_share * float(plain.sum() / row_count)
    )  # EM can collapse to no noise.
    shift = find_shift(pooling.pool_log_odds(posteriors, given)[0][rows], rate)
    sampling_error = 1.65 * ((rate * (1 - rate) + 1 / row_count) / row_count) ** 0.5
    uncertain_share = max(
        spurious_share, 1 - reliabilities[labels].sum() / row_count, dependent_weight > 0
    )
    high = rate + uncertain_share * max(dependent.sum() / row_count - rate, 0) + sampling_error
    low = rate - np.hypot(spurious_rate, sampling_error)
    interval = Interval(rate, float(max(low, 0)), float(min(high, 1)))
    return msgspec.structs.replace(pooling, shift=shift), interval


def _estimate_reliabilities(
    posterior: np.ndarray, given: np.ndarray, overlaps: np.ndarray, config: AuditConfig
) -> np.ndarray:
    """Return each label's reliability, from 0 to 1. It is low where confusions are symmetric and
    the classes overlap, as on an ordinal scale, or where the overlap alone is extreme."""
    class_count, labels = posterior.shape[1], given[given >= 0]
    counts = sum_by_label(posterior, given, class_count).astype(float)
    correct_counts = counts.diagonal() + 1
    np.fill_diagonal(counts, 0)
    odds_ratios = np.minimum(counts * counts.T / np.outer(correct_counts, correct_counts), 1)
    confusions, mistakes = (counts * odds_ratios).sum(1), counts.sum(1) + 1e-9
    sums, sizes = (np.bincount(labels, weights, class_count) for weights in (overlaps, None))

    def compute_ambiguity(overlap: Any, odds_ratio: Any) -> np.ndarray:
        return np.asarray(overlap * (odds_ratio + overlap**3))

    by_class = compute_ambiguity(sums / sizes.clip(1), confusions / mistakes)
    overall = compute_ambiguity(sums.sum() / max(sizes.sum(), 1), confusions.sum() / mistakes.sum())
    # One class's estimate is noisy, so it can only raise the overall one, to their geometric mean.
    return np.asarray(
        1 / (1 + (np.maximum(by_class, overall) * overall / config.max_ambiguity**2) ** 4)
    )
