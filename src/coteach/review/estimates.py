"""How many wrong labels are left, and whether looking for them is still worth it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from coteach.auditing.calibration import apply_verdicts, find_shift
from coteach.auditing.spot_check import Z_95, Interval, compute_wilson_interval
from coteach.storage.record import AuditSummary

MIN_WORTHWHILE_YIELD, YIELD_WINDOW = 0.1, 10  # the share of the next images that are wrong


@dataclass(frozen=True)
class EstimateInputs:
    """A snapshot, by row, so that the estimate can be computed off the event loop."""

    audit: AuditSummary
    prior_log_odds: np.ndarray
    log_odds: np.ndarray  # re-ranked
    labels: np.ndarray
    verdicts: np.ndarray  # 1 for a label that was found wrong, 0 for a right one, else NaN
    is_trusted: np.ndarray  # reviewed before the audit
    is_counted: np.ndarray  # labelled, and in a split that `audit.noise_rate` covers
    is_in_filter: np.ndarray
    is_merged: bool  # whether classes have been merged since the audit


def estimate_noise(inputs: EstimateInputs) -> dict[str, Any]:
    """Of the labels in the filter, as they now stand. With no filter and no decision, the rate
    and its interval are those of the audit."""
    is_open = np.isnan(inputs.verdicts) & (inputs.labels >= 0)
    open_counts = _estimate_open_counts(inputs)
    p_wrong, is_counted_open = np.zeros(len(is_open)), is_open & inputs.is_counted
    shift = 0.0
    if is_counted_open.any():
        shift = find_shift(inputs.log_odds[is_counted_open], open_counts[0] / is_counted_open.sum())
    p_wrong[is_open] = special.expit(inputs.log_odds[is_open] + shift)
    in_scope = inputs.is_counted & inputs.is_in_filter
    if in_scope.sum() < inputs.is_counted.sum():
        # The filter's share of the doubt about the total, and the variance of its own rows.
        part = p_wrong[in_scope]
        count, deviation = part.sum(), Z_95 * np.sqrt(part @ (1 - part))
        margins = np.hypot(count * (open_counts[1:] / max(open_counts[0], 1e-9) - 1), deviation)
        open_counts = np.clip(count + np.r_[0, -margins[0], margins[1]], 0, is_open[in_scope].sum())
    upcoming = p_wrong[is_open & inputs.is_in_filter & ~inputs.is_trusted]
    if len(upcoming) > YIELD_WINDOW:
        upcoming = np.partition(upcoming, -YIELD_WINDOW)[-YIELD_WINDOW:]
    expected_yield = float(upcoming.mean()) if len(upcoming) else 0.0
    rate, low, high = (open_counts / max(in_scope.sum(), 1)).tolist()
    return {
        "wrong_left": round(open_counts[0]),
        "noise_rate": rate if in_scope.any() else None,
        "noise_interval": (low, high),
        "expected_yield": expected_yield,
        "is_worthwhile": expected_yield >= MIN_WORTHWHILE_YIELD,
    }


def _estimate_open_counts(inputs: EstimateInputs) -> np.ndarray:
    """How many counted labels are wrong and undecided: the estimate, and its low and high."""
    rows, audit = inputs.is_counted, inputs.audit
    log_odds, verdicts, count = inputs.prior_log_odds[rows], inputs.verdicts[rows], int(rows.sum())
    bounds = audit.noise_interval or compute_wilson_interval(audit.noise_rate * count, count)[1:]
    interval = Interval(audit.noise_rate, *bounds)
    if inputs.is_merged:
        settled_rate = audit.noise_rate - float(special.expit(log_odds).mean(dtype=float))
        interval = Interval(*(max(value - settled_rate, 0) for value in interval))
    if not np.isnan(verdicts).all():
        verdicts = np.where(np.isnan(verdicts) & inputs.is_trusted[rows], 0, verdicts)
        interval = apply_verdicts(log_odds, interval, verdicts, inputs.labels[rows])[1]
    return np.asarray(np.maximum(np.array(interval) * count - np.nansum(verdicts), 0))
