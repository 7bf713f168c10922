"""The report's table of classes: estimated noise and accuracy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from coteach.storage.findings import Findings
from coteach.storage.record import AccuracySummary, AuditSummary, ClassAccuracy

MIN_RANKED_COUNT = 10  # A rate over fewer images is too uncertain to rank its class first.


class ClassRow(NamedTuple):
    name: str
    image_count: int
    suspect_count: int
    noise_rate: float | None  # None if no label of the class was judged
    score: ClassAccuracy | None


def build_class_rows(
    audit: AuditSummary, findings: Findings, score: AccuracySummary | None
) -> list[ClassRow]:
    """Return one row per class, worst first. The counts cover the rows of `audit.suspects`."""
    is_counted = findings.get_counted_mask(bool(audit.reference_run))
    counts, wrong, suspects = (
        np.bincount(findings["label"][is_counted], weights, len(findings.classes)).tolist()
        for weights in (None, findings["p_wrong"][is_counted], findings["suspect"][is_counted])
    )
    scores = dict(score.per_class) if score else {}
    rows = [
        ClassRow(
            name,
            int(count),
            int(suspect_count),
            wrong_count / count if audit.has_noise_estimate else None,
            scores.pop(name, None),
        )
        for name, count, wrong_count, suspect_count in zip(
            findings.classes, counts, wrong, suspects, strict=True
        )
        if count
    ]
    rows += [ClassRow(name, 0, 0, None, unseen) for name, unseen in scores.items()]
    return sorted(rows, key=_get_noise_rank if audit.has_noise_estimate else _get_accuracy_rank)


def select_noisiest(rows: Sequence[ClassRow], limit: int) -> list[ClassRow]:
    return _select_worst([row for row in rows if row.suspect_count], _get_noise_rank, limit)


def select_least_accurate(rows: Sequence[ClassRow], limit: int) -> list[ClassRow]:
    imperfect = [row for row in rows if row.score and row.score.accuracy < 1]
    return _select_worst(imperfect, _get_accuracy_rank, limit)


def _select_worst(
    rows: list[ClassRow], get_rank: Callable[[ClassRow], tuple[bool, float]], limit: int
) -> list[ClassRow]:
    """Select up to `limit` rows, small classes last, and order the selection by rate."""
    return sorted(sorted(rows, key=get_rank)[:limit], key=lambda row: get_rank(row)[1])


def _get_noise_rank(row: ClassRow) -> tuple[bool, float]:
    return row.image_count < MIN_RANKED_COUNT, -(row.noise_rate or 0)


def _get_accuracy_rank(row: ClassRow) -> tuple[bool, float]:
    count, accuracy = (row.score.count, row.score.accuracy) if row.score else (0, 1)
    return count < MIN_RANKED_COUNT, accuracy
