"""Renders `report.html`, a self-contained page."""

import base64
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coteach.auditing.layout import Layout
from coteach.auditing.spot_check import SpotCheck
from coteach.data.dataset import Skipped
from coteach.data.images import make_thumbnail
from coteach.errors import UnreadableImageError
from coteach.files import write_file
from coteach.parallel import map_ordered
from coteach.report import charts, classes, overview, summary
from coteach.report.map_image import draw_maps
from coteach.report.markup import templates
from coteach.report.names import abbreviate_names
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.record import Record

THUMBNAIL_SIDE = 160
MAX_SUSPECTS, MAX_EXAMPLES, MAX_CLASSES, MAX_PAIRS, MAX_SKIPPED = 48, 12, 20, 12, 100
WORST_CLASS_COUNT = 3

# Users' text is escaped, so it cannot match. Reports of earlier releases have this `</h1>` too.
_STATUS_SLOT = re.compile(
    rb'</h1>(\s*<section id="(spot-check|progress)".*?</section>)*', re.DOTALL
)


def render_report(
    directory: Path,
    record: Record,
    findings: Findings,
    history: Sequence[dict[str, Any]],
    skipped: Sequence[Skipped],
    layout: Layout | None = None,
) -> str:
    audit, metrics = record.audit, record.metrics
    assert audit is not None
    accuracy = overview.select_accuracy(record, audit)
    score = accuracy.score if accuracy else None
    class_rows = [] if audit.tags else classes.build_class_rows(audit, findings, score)
    by_k = list(enumerate(metrics.accuracy_by_k, 1)) if metrics else []
    return templates.get_template("report.html").render(
        name=directory.resolve().name,
        record=record,
        audit=audit,
        opening=summary.format_opening(record),
        has_boxes=bool(findings.get_cell("box", 0)),
        warnings=overview.list_warnings(record, audit),
        noise_interval=summary.format_noise_interval(audit),
        accuracy=accuracy,
        mean_auc=summary.compute_mean_auc(audit),
        short_names=abbreviate_names(row.name for row in class_rows),
        maps=draw_maps(layout, findings) if layout else None,
        features=summary.format_features(record, is_detailed=True),
        noisiest=classes.select_noisiest(class_rows, WORST_CLASS_COUNT),
        least_accurate=classes.select_least_accurate(class_rows, WORST_CLASS_COUNT),
        steps=overview.list_next_steps(directory, record, audit),
        class_rows=class_rows,
        top_classes=MAX_CLASSES,
        min_ranked_count=classes.MIN_RANKED_COUNT,
        class_faults=summary.format_class_faults(record, MAX_PAIRS),
        pairs=[
            (findings.classes[a], findings.classes[b], n)
            for a, b, n in findings.count_confusions()[:MAX_PAIRS]
        ],
        sentences=[*summary.format_headline(record), *summary.format_notes(record)],
        galleries=_build_galleries(findings, record),
        totals=summary.count_findings(audit) | {"suspects": audit.total_suspect_count},
        by_k=charts.build_line_chart({"": by_k}, ".0%", log_x=True, marker=record.k_star),
        loss=charts.build_line_chart(_extract_curves(history, "loss"), ".2f"),
        by_epoch=charts.build_line_chart(_extract_curves(history, "validation_accuracy"), ".1%"),
        skipped=skipped[:MAX_SKIPPED],
        size=(charts.WIDTH, charts.HEIGHT),
    )


class ReviewStatus(NamedTuple):
    """What has happened since the run."""

    check: SpotCheck | None
    notice: str | None  # for an unfinished check
    decided_count: int
    open_suspect_count: int


def write_review_status(directory: Path, status: ReviewStatus | None) -> None:
    """Insert `status` into the run's report, or remove its sections if it is None. The rest is not
    rendered again, because the source images of its thumbnails may have moved."""
    if not (path := directory / schema.REPORT).is_file():
        return
    template = templates.get_template("review_status.html")
    section = template.render(status._asdict()).strip() if status else ""
    content = path.read_bytes()
    updated = _STATUS_SLOT.sub(lambda _: f"</h1>{section}".encode(), content, count=1)
    if updated != content:
        write_file(path, updated)


def _build_galleries(findings: Findings, record: Record) -> dict[str, list[dict[str, Any]]]:
    value_ranges = record.preprocessing.to_preprocessing().value_ranges
    is_batch = bool(record.audit and record.audit.reference_run)

    def build_card(row: int) -> dict[str, Any]:
        try:
            thumbnail = base64.b64encode(
                make_thumbnail(findings.get_source(row), THUMBNAIL_SIDE, value_ranges)
            ).decode()
        except UnreadableImageError:
            thumbnail = ""
        names = [*findings.classes, ""]
        return {
            "thumbnail": thumbnail,
            "label": names[findings["label"][row]],
            "suggested": names[findings["suggested"][row]],
            **{
                column: findings.get_cell(column, row)
                for column in ("image", "p_wrong", "votes", "split")
            },
        }

    gallery_rows = {name: rows[:MAX_EXAMPLES] for name, rows in findings.group_by_finding().items()}
    # Its count is of the leaked images, without their copies in training.
    is_leaked = findings["leak"] & (~findings.is_training | is_batch)
    gallery_rows["leaks"] = np.flatnonzero(is_leaked)[:MAX_EXAMPLES]
    gallery_rows["suspects"] = np.flatnonzero(findings["suspect"] & ~findings["outlier"])[
        :MAX_SUSPECTS
    ]
    return {name: list(map_ordered(build_card, rows)) for name, rows in gallery_rows.items()}


def _extract_curves(history: Sequence[dict[str, Any]], metric: str) -> charts.Series:
    curves = defaultdict(list)
    for epoch, entry in enumerate(history, 1):
        if metric in entry:
            curves[entry["phase"]].append((epoch, entry[metric]))
    return curves
