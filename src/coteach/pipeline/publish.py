"""The files of a run directory that need no model, and their publication. This imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coteach.data.safe_csv import format_csv
from coteach.files import hash_file, write_atomically, write_file
from coteach.pipeline.results import RunResults
from coteach.report.page import render_report
from coteach.storage import schema
from coteach.storage.decisions import hand_over_decisions
from coteach.storage.directory import publish_results
from coteach.storage.history import History
from coteach.storage.record import AnnotatorRecord


def publish_run(
    directory: Path, results: RunResults, epochs: Sequence[dict[str, Any]] = ()
) -> None:
    """Writes `results` beside any model files in the staging directory, and commits them all."""
    staging, analysis = directory / schema.RESULTS, results.analysis
    record, diagnosis, images = results.record, results.diagnosis, results.images
    images.write(staging / schema.IMAGES)
    write_file(staging / schema.SKIPPED, format_csv(["image", "reason"], results.skipped))
    if analysis.embedding and not analysis.reference:
        analysis.embedding.save_extractor(staging)
    if diagnosis and not analysis.reference:
        analysis.auditor.rename_classes(record.classes).save(staging / schema.AUDITOR)
    if diagnosis:
        findings = diagnosis.findings
        write_file(staging / schema.LABELS, findings.format_labels_csv())
        write_file(staging / schema.DUPLICATES, diagnosis.duplicates_csv)
        if annotators := diagnosis.summary.annotators:
            write_file(staging / schema.ANNOTATORS, _format_annotators_csv(annotators))
        with write_atomically(staging / schema.SAMPLES) as temporary_path:
            findings.write(temporary_path)
        report = render_report(directory, record, findings, epochs, results.skipped)
        write_file(staging / schema.REPORT, report)
    write_file(staging / schema.RECORD, record.format_json())
    history = History.open(record.settings["history"])
    if not history.path:
        history.add_decisions(analysis.prepared.decisions.get_decisions())
    hand_over_decisions(directory, images.index, str(hash_file(staging / schema.RECORD)), history)
    publish_results(directory)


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
