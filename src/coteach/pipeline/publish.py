"""The files of a run directory that need no model, and their publication. This imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coteach.auditing.archive import write_archive
from coteach.data.dataset import DROPPED
from coteach.data.safe_csv import format_csv
from coteach.decisions.corrections_file import CorrectionsFile
from coteach.files import write_atomically, write_file
from coteach.pipeline.decide import AppliedDecisions
from coteach.pipeline.results import RunResults
from coteach.report.page import render_report
from coteach.storage import schema
from coteach.storage.directory import publish_results
from coteach.storage.dropped import write_dropped
from coteach.storage.project import open_corrections_file, open_run_log, try_read_record
from coteach.storage.record import AnnotatorRecord


def publish_run(
    directory: Path, results: RunResults, epochs: Sequence[dict[str, Any]] = ()
) -> None:
    """Writes `results` beside any model files in the staging directory, and commits them all."""
    staging, analysis = directory / schema.RESULTS, results.analysis
    record, diagnosis, images = results.record, results.diagnosis, results.images
    images.write(staging / schema.IMAGES)
    write_file(staging / schema.SKIPPED, format_csv(["image", "reason"], results.skipped))
    if plan := analysis.plan:
        write_archive(staging / schema.PLAN, plan)
    if diagnosis and not analysis.reference:
        analysis.save_auditor(staging / schema.AUDITOR)
    if diagnosis:
        findings = diagnosis.findings
        write_file(staging / schema.LABELS, findings.format_labels_csv())
        write_file(staging / schema.DUPLICATES, diagnosis.duplicates_csv)
        if annotators := diagnosis.summary.annotators:
            write_file(staging / schema.ANNOTATORS, _format_annotators_csv(annotators))
        with write_atomically(staging / schema.SAMPLES) as temporary_path:
            findings.write(temporary_path, record.is_multi_label)
        if tags := diagnosis.tags:
            write_archive(staging / schema.TAG_FINDINGS, tags)
            write_file(staging / schema.TAGS, tags.format_csv(findings, record.classes))
        if index := diagnosis.search_index:
            write_archive(staging / schema.SEARCH_INDEX, index)
        rows = analysis.dataset.listing.rows
        if dropped := {row.name: row.source for row in rows if row.problem == DROPPED}:
            write_dropped(staging / schema.DROPPED, dropped)
        layout = index.layout if index else None
        report = render_report(directory, record, findings, epochs, results.skipped, layout)
        write_file(staging / schema.REPORT, report)
    write_file(staging / schema.RECORD, record.format_json())
    decisions = analysis.prepared.decisions
    if decisions.resolution.latest or decisions.resolution.tags:
        write_file(staging / schema.APPLIED_DECISIONS, decisions.format_log())
    _write_corrections(directory, decisions)
    publish_results(directory)


def _write_corrections(directory: Path, decisions: AppliedDecisions) -> None:
    """Makes the file that of the run that is about to be published. Every row stays."""
    file = CorrectionsFile(directory / schema.CORRECTIONS, decisions.images, decisions.log)
    if not (file.path.exists() or decisions.resolution.latest):
        return
    with file.lock():
        is_stale = False
        if replaced := try_read_record(directory):  # The file's names are still that run's.
            old = open_corrections_file(directory, replaced, open_run_log(directory, replaced))
            old.import_edits()
            # A run without history shows no decision of the project, where they are safe.
            is_hidden = decisions.log.is_isolated and not old.log.is_isolated
            file.rows = [row for row in old.rows if not (is_hidden and row.id in old.log.ids)]
            is_stale = len(file.rows) < len(old.rows)
        else:
            file.import_edits()
        file.write_view(decisions.resolution, is_forced=is_stale)


def _format_annotators_csv(annotators: Sequence[AnnotatorRecord]) -> str:
    rows = (
        [
            a.name,
            str(a.votes),
            *(f"{share:.4f}" for share in (a.accuracy, *a.interval)),
            a.format_confusions(),
        ]
        for a in annotators
    )
    return format_csv(["annotator", "votes", "accuracy", "low", "high", "confusions"], rows)
