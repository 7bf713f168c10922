"""Estimates the number of remaining wrong labels, and the yield of further review."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from coteach.auditing.calibration import apply_verdicts, find_shift
from coteach.auditing.spot_check import Z_95, Interval, compute_wilson_interval
from coteach.storage.record import AuditSummary

# The yield is the mean p_wrong of the next YIELD_WINDOW images.
MIN_WORTHWHILE_YIELD, YIELD_WINDOW = 0.1, 10


@dataclass(frozen=True)
class EstimateInputs:
    """A snapshot of per-row arrays, so that the estimate can be computed off the event loop."""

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
    """Estimate the noise of the current labels in the filter. With no filter and no decision, the
    rate and its interval equal the audit's."""
    is_pending = np.isnan(inputs.verdicts) & (inputs.labels >= 0)
    pending_counts = _estimate_pending_counts(inputs)
    p_wrong, is_counted_pending = np.zeros(len(is_pending)), is_pending & inputs.is_counted
    shift = 0.0
    if is_counted_pending.any():
        shift = find_shift(
            inputs.log_odds[is_counted_pending], pending_counts[0] / is_counted_pending.sum()
        )
    p_wrong[is_pending] = special.expit(inputs.log_odds[is_pending] + shift)
    in_scope = inputs.is_counted & inputs.is_in_filter
    if in_scope.sum() < inputs.is_counted.sum():
        # Combine the total's relative uncertainty with the Bernoulli variance of the filtered rows.
        scoped = p_wrong[in_scope]
        count, deviation = scoped.sum(), Z_95 * np.sqrt(scoped @ (1 - scoped))
        margins = np.hypot(
            count * (pending_counts[1:] / max(pending_counts[0], 1e-9) - 1), deviation
        )
        pending_counts = np.clip(
            count + np.r_[0, -margins[0], margins[1]], 0, is_pending[in_scope].sum()
        )
    upcoming = p_wrong[is_pending & inputs.is_in_filter & ~inputs.is_trusted]
    if len(upcoming) > YIELD_WINDOW:
        upcoming = np.partition(upcoming, -YIELD_WINDOW)[-YIELD_WINDOW:]
    expected_yield = float(upcoming.mean()) if len(upcoming) else 0.0
    rate, low, high = (pending_counts / max(in_scope.sum(), 1)).tolist()
    return {
        "wrong_left": round(pending_counts[0]),
        "noise_rate": rate if in_scope.any() else None,
        "noise_interval": (low, high),
        "expected_yield": expected_yield,
        "is_worthwhile": expected_yield >= MIN_WORTHWHILE_YIELD,
    }


def _estimate_pending_counts(inputs: EstimateInputs) -> np.ndarray:
    """Return the number of counted labels that are wrong and undecided, as (estimate, low,
    high)."""
    rows, audit = inputs.is_counted, inputs.audit
    log_odds, verdicts, count = inputs.prior_log_odds[rows], inputs.verdicts[rows], int(rows.sum())
    bounds = audit.noise_interval or compute_wilson_interval(audit.noise_rate * count, count)[1:]
    interval = Interval(audit.noise_rate, *bounds)
    if inputs.is_merged:
        resolved_rate = audit.noise_rate - float(special.expit(log_odds).mean(dtype=float))
        interval = Interval(*(max(value - resolved_rate, 0) for value in interval))
    if not np.isnan(verdicts).all():
        verdicts = np.where(np.isnan(verdicts) & inputs.is_trusted[rows], 0, verdicts)
        interval = apply_verdicts(log_odds, interval, verdicts, inputs.labels[rows])[1]
    return np.asarray(np.maximum(np.array(interval) * count - np.nansum(verdicts), 0))
