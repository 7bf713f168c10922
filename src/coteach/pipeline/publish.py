"""The files of a run directory that need no model, and their publication. This imports no torch."""

import itertools
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from coteach.config.readouts import OUTPUT
from coteach.config.settings import Settings
from coteach.data.dataset import Dataset
from coteach.data.images import Preprocessing
from coteach.data.listing import escape_file_name
from coteach.data.safe_csv import format_csv
from coteach.files import hash_file, write_atomically, write_file
from coteach.pipeline.diagnose import Diagnosis
from coteach.pipeline.duplicates import Duplicates
from coteach.pipeline.prepare import PreparedData
from coteach.report.page import render_report
from coteach.storage import schema
from coteach.storage.decisions import hand_over_decisions
from coteach.storage.directory import publish_results
from coteach.storage.history import History
from coteach.storage.images import RunImages
from coteach.storage.record import AnnotatorRecord, DataSummary, FeatureSource, InputShape, Record
from coteach.version import __version__

_LIBRARIES = ["torch", "timm", "onnxruntime", "numpy", "pillow"]


def build_record(
    prepared: PreparedData,
    dataset: Dataset,
    settings: Settings,
    preprocessing: Preprocessing,
    diagnosis: Diagnosis | None,
    source: FeatureSource | None,
) -> Record:
    """Of a run with no model. `dataset` is that of `prepared`, less late failures."""
    listing, defaults = dataset.listing, asdict(Settings())
    return Record(
        format_version=schema.FORMAT_VERSION,
        classes=dataset.classes,
        preprocessing=InputShape.from_preprocessing(preprocessing),
        architecture=source.backbone if source else "",
        k_star=0,
        model=None,
        settings=asdict(settings.resolve_paths()),
        given_settings={k: v for k, v in asdict(settings).items() if v != defaults[k]},
        data=DataSummary(
            path=escape_file_name(str(listing.path)),
            layout=listing.layout,
            columns=listing.columns,
            images={split: len(samples) for split, samples in dataset.splits.items()},
            skipped=len(dataset.skipped),
            merged_spellings=dataset.merged,
            unseen_classes=dataset.unseen,
            unmatched_corrections=prepared.unmatched_corrections,
            has_digests=True,
            case_sensitive=listing.case_sensitive,
            decisions=len(prepared.decisions.get_decisions()),
            has_images=listing.has_images,
            is_ordered=listing.is_ordered,
            outdated_decisions=prepared.decisions.outdated,
        ),
        audit=diagnosis.summary if diagnosis else None,
        metrics=None,
        graph_sha256=None,
        graph_data_sha256=None,
        versions={"python": platform.python_version(), "coteach": __version__}
        | {name: version(name) for name in _LIBRARIES},
        readouts=source.readouts if source else (OUTPUT,),
        cascade=source.cascade if source else None,
        is_adapted=bool(source and source.is_adapted),
    )


def publish_run(
    directory: Path,
    record: Record,
    prepared: PreparedData,
    dataset: Dataset,
    duplicates: Duplicates,
    diagnosis: Diagnosis | None,
    epochs: Sequence[dict[str, Any]] = (),
) -> None:
    staging, splits = directory / schema.RESULTS, prepared.dataset.splits
    digests = [digest for samples in splits.values() for digest in samples.rows.digests]
    seen = {*splits["train"].rows.digests, *itertools.compress(digests, duplicates.is_leak)}
    images = RunImages.from_listing(prepared.listing, seen)
    images.write(staging / schema.IMAGES)
    write_file(staging / schema.SKIPPED, format_csv(["image", "reason"], dataset.skipped))
    if diagnosis:
        findings = diagnosis.findings
        write_file(staging / schema.LABELS, findings.format_labels_csv())
        write_file(staging / schema.DUPLICATES, diagnosis.duplicates_csv)
        if annotators := diagnosis.summary.annotators:
            write_file(staging / schema.ANNOTATORS, _format_annotators_csv(annotators))
        with write_atomically(staging / schema.SAMPLES) as temporary_path:
            findings.write(temporary_path)
        report = render_report(directory, record, findings, epochs, dataset.skipped)
        write_file(staging / schema.REPORT, report)
    write_file(staging / schema.RECORD, record.format_json())
    history = History.open(record.settings["history"])
    if not history.path:
        history.add_decisions(prepared.decisions.get_decisions())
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
