"""Checks an audit against limits on noise and leaks, for use in CI."""

from coteach.errors import CoteachError, format_names, format_parameter
from coteach.storage.record import AuditSummary


def _check_limits(max_noise_rate: float | None, max_leak_count: int | None) -> None:
    if max_noise_rate is not None and not 0 <= max_noise_rate <= 1:
        raise CoteachError(
            f"{format_parameter('max_noise_rate')} must be from 0 to 1, not {max_noise_rate}"
        )
    if max_leak_count is not None and max_leak_count < 0:
        raise CoteachError(
            f"{format_parameter('max_leak_count')} must be at least 0, not {max_leak_count}"
        )


def list_violations(
    audit: AuditSummary,
    unseen_classes: list[str],
    max_noise_rate: float | None,
    max_leak_count: int | None,
) -> list[str]:
    """Return a message for each exceeded limit. `max_noise_rate` applies to each split, and an
    audit without a noise estimate violates it."""
    _check_limits(max_noise_rate, max_leak_count)
    violations = []
    if max_noise_rate is not None:
        rates = {"train": audit.noise_rate} if not audit.reference_run else {}
        rates |= {split: summary.noise_rate for split, summary in audit.splits.items()}
        violations += [
            f"About {rate:.1%} of the {split} labels look wrong, "
            f"over the limit of {max_noise_rate:.1%}."
            for split, rate in rates.items()
            if rate > max_noise_rate
        ]
        if audit.reference_run and unseen_classes:
            violations.append(f"These classes could not be judged: {format_names(unseen_classes)}.")
        if not audit.has_noise_estimate:
            violations.append("No label could be judged, so the noise rate is unknown.")
    if max_leak_count is not None and audit.leaked_images > max_leak_count:
        violations.append(
            f"Leaked images: {audit.leaked_images:,}, over the limit of {max_leak_count:,}."
        )
    return violations
