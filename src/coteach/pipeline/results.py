"""All that a run directory says about the data, computed before anything is written."""

import itertools
import platform
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from coteach.config.readouts import OUTPUT
from coteach.config.settings import QUALITIES, Settings
from coteach.data.dataset import Dataset, Skipped, build_dataset
from coteach.data.images import Preprocessing
from coteach.data.listing import escape_file_name
from coteach.data.sources import Source
from coteach.errors import FILE_NOT_FOUND
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.diagnose import Diagnosis
from coteach.storage import schema
from coteach.storage.images import RunImages
from coteach.storage.locations import get_relative_path
from coteach.storage.record import DataSummary, InputShape, Record
from coteach.version import __version__

_LIBRARIES = ["torch", "timm", "onnxruntime", "numpy", "pillow"]


@dataclass(frozen=True)
class RunResults:
    analysis: Analysis
    record: Record
    diagnosis: Diagnosis | None  # None without an audit
    images: RunImages
    skipped: list[Skipped]


def collect_results(
    directory: Path,
    analysis: Analysis,
    settings: Settings,
    unreadable: dict[Source, str] | None = None,
) -> RunResults:
    """`unreadable` holds the images that failed to decode only in training."""
    prepared, dataset = analysis.prepared, analysis.dataset
    diagnosis = analysis.diagnose() if settings.audit else None
    digests = [digest for samples in dataset.splits.values() for digest in samples.rows.digests]
    seen = {*dataset.train.rows.digests, *itertools.compress(digests, analysis.duplicates.is_leak)}
    if unreadable:
        readable = build_dataset(dataset.listing, prepared.unreadable | unreadable)
        dataset = replace(dataset, splits=readable.splits, skipped=readable.skipped)
    record = _build_record(directory, analysis, dataset, settings, diagnosis)
    images = RunImages.from_listing(prepared.listing, seen)
    return RunResults(analysis, record, diagnosis, images, dataset.skipped)


def collect_audit_results(directory: Path, analysis: Analysis, settings: Settings) -> RunResults:
    """Without a model to use them, the images that the audit cannot judge count as skipped."""
    results = collect_results(directory, analysis, settings)
    unjudged = results.diagnosis.unjudged if results.diagnosis else []
    skipped = [*results.skipped, *unjudged]
    data = structs.replace(results.record.data, skipped=len(skipped), unjudged=len(unjudged))
    return replace(results, record=structs.replace(results.record, data=data), skipped=skipped)


def _build_record(
    directory: Path,
    analysis: Analysis,
    dataset: Dataset,
    settings: Settings,
    diagnosis: Diagnosis | None,
) -> Record:
    """The record without a model. `dataset` also lacks the images that failed in training."""
    prepared, source, plan = analysis.prepared, analysis.source, analysis.plan
    size, edge = (source.size, source.short_edge) if source else (QUALITIES["default"][1], None)
    preprocessing = Preprocessing(size, edge, prepared.value_ranges)
    failures = {*prepared.unreadable.values(), FILE_NOT_FOUND}  # Other rows are skipped on purpose.
    listing, defaults, resolution = (
        dataset.listing,
        asdict(Settings()),
        prepared.decisions.resolution,
    )
    resolved = replace(settings, multi_label=listing.is_multi_label).resolve_paths()
    return Record(
        format_version=schema.FORMAT_VERSION,
        classes=dataset.outputs,
        preprocessing=InputShape.from_preprocessing(preprocessing),
        architecture=source.backbone if source else "",
        k_star=0,
        model=None,
        settings=asdict(resolved) | (plan.get_settings() if plan else {}),
        given_settings={k: v for k, v in asdict(settings).items() if v != defaults[k]},
        data=DataSummary(
            path=escape_file_name(str(listing.path)),
            layout=listing.layout,
            columns=listing.columns,
            images={split: len(samples) for split, samples in dataset.splits.items()},
            skipped=len(dataset.skipped),
            unreadable=sum(item.reason in failures for item in dataset.skipped),
            merged_spellings=dataset.merged,
            unseen_classes=dataset.unseen,
            unmatched_corrections=prepared.decisions.unmatched_corrections,
            has_digests=True,
            case_sensitive=listing.case_sensitive,
            decisions=len(resolution.latest) + len(resolution.tags),
            has_images=listing.has_images,
            is_ordered=listing.is_ordered,
            outdated_decisions=sorted(d.image for d in prepared.decisions.resolution.outdated),
            relative_path=get_relative_path(escape_file_name(str(listing.path)), directory),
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
        decisions=prepared.decisions.summarise(prepared.listing, directory),
        first_pass_size=plan.first_pass_size if plan else None,
        cascade_share=plan.cascade.share if plan and plan.cascade else None,
        class_name_share=analysis.get_name_share() if diagnosis else 0,
    )
