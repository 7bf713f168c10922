"""Calibration of the noise rate by a common shift of the log odds, and selection of the
suspects."""

import numpy as np
from scipy import optimize, special

from coteach.auditing.spot_check import Interval

MAX_SHIFT, BIN_WIDTH = 20, 0.1
SHIFTS = np.linspace(-MAX_SHIFT, MAX_SHIFT, 801)
# The cases for "wrong" verdicts that the odds do not explain: there are none; all labels have a
# noise rate that is independent of the features; or the reviewer recorded only mistakes, which is
# no evidence on the other labels. The prior assigns high rates mostly to the last case.
_HIDDEN, _LISTED = np.geomspace(0.01, 0.5, 20), np.linspace(0.05, 0.99, 20)
UNEXPLAINED_RATES, HIDDEN_RATES = np.r_[0, _HIDDEN, _LISTED], np.r_[0, _HIDDEN, 0 * _LISTED]
CASE_PRIOR = np.r_[0.796, np.full(20, 0.0002), 0.03 * _LISTED**2]
BATCH_SHIFT_SCALE = 3  # A new batch may be twenty times as noisy, or as clean.
# People choose what they review, so a few verdicts say little about the other labels. At this
# count, they have half the weight of a random sample.
HALF_WEIGHT_COUNT = 30
# Bounds on a verdict's probability limit the influence of those that contradict extreme odds.
VERDICT_BOUNDS = 0.002, 0.9


def _bin_log_odds(log_odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the count of each occupied bin, so that a search reads the rows once."""
    log_odds = log_odds.clip(-3 * MAX_SHIFT, 3 * MAX_SHIFT)
    bins = ((log_odds + 3 * MAX_SHIFT) / BIN_WIDTH).astype(np.intp)
    counts = np.bincount(bins)
    return np.bincount(bins, log_odds)[counts > 0] / counts[counts > 0], counts[counts > 0]


def find_shift(log_odds: np.ndarray, noise_rate: float) -> float:
    """Return the shift at which the mean probability is `noise_rate`, clipped to ±`MAX_SHIFT`."""
    values, counts = _bin_log_odds(log_odds)

    def compute_excess(shift: float) -> float:
        return float(special.expit(values + shift) @ counts - noise_rate * len(log_odds))

    if compute_excess(-MAX_SHIFT) >= 0:
        return -MAX_SHIFT
    if compute_excess(MAX_SHIFT) <= 0:
        return MAX_SHIFT
    return float(optimize.brentq(compute_excess, -MAX_SHIFT, MAX_SHIFT, xtol=1e-4))


def apply_verdicts(
    log_odds: np.ndarray, interval: Interval, verdicts: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, Interval]:
    """Return each label's probability of being wrong, and the noise rate, given some reviews.

    `verdicts` is 1 for a wrong label, 0 for a right one and NaN for the rest. `interval` sets a
    heavy-tailed prior on the shift. Reviewers may choose labels by their odds without biasing it.
    """
    is_open = np.isnan(verdicts)
    if is_open.all():
        return special.expit(log_odds), interval
    values, counts = _bin_log_odds(log_odds[is_open])
    open_counts = special.expit(values + SHIFTS[:, None]) @ counts
    values, inverse = np.unique(log_odds[~is_open].round(1), return_inverse=True)
    p_wrong = special.expit(values + SHIFTS[:, None])
    prior_rates = (open_counts + p_wrong @ np.bincount(inverse)) / len(log_odds)
    low, high = np.interp([interval.low, interval.high], prior_rates, SHIFTS)
    # Student's t with two degrees of freedom has 95% of its mass within 4.3 scales.
    scales = np.maximum(np.where(SHIFTS < 0, -low, high), 0.2) / 4.3
    log_density = -1.5 * np.log1p((SHIFTS / scales) ** 2 / 2) - np.log(scales)
    hidden = HIDDEN_RATES[:, None]  # From here, the first two axes are (case, shift).
    p_wrong = np.interp(p_wrong, [0, 1], VERDICT_BOUNDS)
    p_wrong = p_wrong + UNEXPLAINED_RATES[:, None, None] * (1 - p_wrong)
    log_density = log_density + np.log(CASE_PRIOR)[:, None]
    weight = len(inverse) / (len(inverse) + HALF_WEIGHT_COUNT)
    log_density += np.log(p_wrong) @ np.bincount(inverse, weight * verdicts[~is_open])
    log_density += np.log1p(-p_wrong) @ np.bincount(inverse, weight * (1 - verdicts[~is_open]))
    density, open_counts = (
        special.softmax(log_density),
        open_counts + hidden * (is_open.sum() - open_counts),
    )
    low, median, high = np.quantile(
        open_counts.ravel(), [0.025, 0.5, 0.975], weights=density.ravel(), method="inverted_cdf"
    )
    hidden_rate = np.quantile(HIDDEN_RATES, 0.5, weights=density.sum(1), method="inverted_cdf")
    visible_rate = (median / max(is_open.sum(), 1) - hidden_rate) / (1 - hidden_rate)
    result = special.expit(log_odds + find_shift(log_odds[is_open], visible_rate))
    result = np.where(is_open, result + hidden_rate * (1 - result), verdicts)
    rate, (low, high) = float(result.mean()), (np.r_[low, high] + np.nansum(verdicts)) / len(result)
    interval = Interval(rate, min(float(low), rate), max(float(high), rate))
    return _limit_largest_label(result.astype(np.float32), interval, log_odds, labels, verdicts)


def _limit_largest_label(
    p_wrong: np.ndarray,
    interval: Interval,
    log_odds: np.ndarray,
    labels: np.ndarray,
    verdicts: np.ndarray,
) -> tuple[np.ndarray, Interval]:
    """Limit the inferred mistakes of the largest label to the known size of the other classes, to
    which they would belong. Otherwise verdicts on a rare label could flag most of it."""
    is_largest = labels == np.bincount(labels).argmax()
    is_open = is_largest & np.isnan(verdicts)
    known_count = (1 - p_wrong[~is_largest]).sum() + np.nansum(verdicts[is_largest])
    limit = max(known_count, special.expit(log_odds[is_open]).sum())
    if p_wrong[is_open].sum() <= limit:
        return p_wrong, interval
    shift = find_shift(log_odds[is_open], limit / is_open.sum())
    result = np.where(is_open, special.expit(log_odds + shift), p_wrong).astype(np.float32)
    rate = float(result.mean())
    low = min(interval.low, float(result[~is_open].sum() / len(result)))
    return result, Interval(rate, low, interval.high)


def estimate_batch_shift(log_odds: np.ndarray, fitted_rate: float) -> np.float32:
    """Return the most probable shift for a batch with its own noise rate. `log_odds` assume
    `fitted_rate`."""
    values, counts = _bin_log_odds(log_odds)
    prior = special.logit(np.clip(fitted_rate, 1e-4, 0.99))
    log_density = np.logaddexp(0, values + SHIFTS[:, None]) @ counts
    log_density -= (
        len(log_odds) * np.logaddexp(0, prior + SHIFTS) + (SHIFTS / BATCH_SHIFT_SCALE) ** 2 / 2
    )
    return np.float32(SHIFTS[log_density.argmax()])


def select_suspects(p_wrong: np.ndarray, min_probability: float) -> np.ndarray:
    """Return the mask with the best expected F1. Its threshold is half that F1, so at most 0.5."""
    ordered = -np.sort(-np.nan_to_num(p_wrong))
    found = ordered.cumsum(dtype=float)
    best_f1 = (2 * found / (np.arange(1, len(found) + 1) + found[-1])).max()
    return np.asarray(p_wrong > max(best_f1 / 2, min_probability))
