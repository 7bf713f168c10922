"""Checks an audit against limits on noise and leaks, for use in CI."""

from coteach.errors import CoteachError, format_names, format_parameter
from coteach.report.summary import list_unreliable_classes
from coteach.storage import schema
from coteach.storage.record import AuditSummary, Record

MAX_UNREADABLE_SHARE = 0.05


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
    record: Record,
    max_noise_rate: float | None,
    max_leak_count: int | None,
) -> list[str]:
    """Return a message for each exceeded limit. `max_noise_rate` applies to each split, and an
    audit without a noise estimate violates it."""
    audit, unseen_classes = record.audit, record.data.unseen_classes
    assert audit is not None
    _check_limits(max_noise_rate, max_leak_count)
    violations, data = [], record.data
    total = sum(data.images.values()) + data.unreadable
    if (max_noise_rate, max_leak_count) != (
        None,
        None,
    ) and data.unreadable > MAX_UNREADABLE_SHARE * total:
        violations.append(
            f"{data.unreadable:,} of {total:,} images could not be read, so they were not checked; "
            f"see {schema.SKIPPED}."
        )
    if max_noise_rate is not None:
        for split, (rate, decided_count) in _estimate_given_noise(record, audit).items():
            if rate > max_noise_rate:
                violations.append(
                    f"About {rate:.1%} of the {split} labels look wrong, "
                    f"over the limit of {max_noise_rate:.1%}."
                    + f" {decided_count:,} of them already have a decision, which relabel writes "
                    "into the data." * bool(decided_count)
                )
        violations += _list_ambiguous_classes(record, audit, max_noise_rate)
        if audit.reference_run and unseen_classes:
            violations.append(f"These classes could not be judged: {format_names(unseen_classes)}.")
        if not audit.has_noise_estimate:
            violations.append("No label could be judged, so the noise rate is unknown.")
    leak_count = max(
        audit.leaked_images, record.decisions.given_leak_count if record.decisions else 0
    )
    if max_leak_count is not None and leak_count > max_leak_count:
        violations.append(f"Leaked images: {leak_count:,}, over the limit of {max_leak_count:,}.")
    return violations


def _list_ambiguous_classes(record: Record, audit: AuditSummary, limit: float) -> list[str]:
    """Return a message if mistakes that the audit cannot see could exceed `limit`."""
    names = list_unreliable_classes(record)
    if not (names and audit.informed and audit.noise_interval and audit.noise_interval[1] > limit):
        return []
    return [
        f"The labels of {format_names(names)} could not be judged, so up to "
        f"{audit.noise_interval[1]:.1%} may be wrong, over the limit of {limit:.1%}."
    ]


def _estimate_given_noise(record: Record, audit: AuditSummary) -> dict[str, tuple[float, int]]:
    """By split, the share of the data's own labels that are wrong, and how many of those a decision
    has replaced or dropped. The audit saw the labels after the decisions."""
    counts = {"train": record.data.images["train"] - audit.unlabelled}
    counts |= {name: split.images - split.unlabelled for name, split in audit.splits.items()}
    results, decisions = {}, record.decisions
    for split, rate in audit.get_noise_rates().items():
        dropped = decisions.dropped_counts.get(split, 0) if decisions else 0
        decided = dropped + (decisions.corrected_counts.get(split, 0) if decisions else 0)
        if decided:
            rate = (rate * counts[split] + decided) / (counts[split] + dropped)
        results[split] = (
            max(rate, decisions.given_noise_rates.get(split, 0) if decisions else 0),
            decided,
        )
    return results
