"""All that a run directory says about the data, computed before anything is written."""

import itertools
import platform
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version

from coteach.config.readouts import OUTPUT
from coteach.config.settings import QUALITIES, Settings
from coteach.data.dataset import Dataset, Skipped, build_dataset
from coteach.data.images import Preprocessing
from coteach.data.listing import escape_file_name
from coteach.data.sources import Source
from coteach.pipeline.analyse import Analysis
from coteach.pipeline.diagnose import Diagnosis
from coteach.storage import schema
from coteach.storage.images import RunImages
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
    analysis: Analysis, settings: Settings, unreadable: dict[Source, str] | None = None
) -> RunResults:
    """`unreadable` holds the images that failed to decode only in training."""
    prepared, dataset = analysis.prepared, analysis.dataset
    diagnosis = analysis.diagnose() if settings.audit else None
    digests = [digest for samples in dataset.splits.values() for digest in samples.rows.digests]
    seen = {*dataset.train.rows.digests, *itertools.compress(digests, analysis.duplicates.is_leak)}
    if unreadable:
        readable = build_dataset(dataset.listing, prepared.unreadable | unreadable)
        dataset = replace(dataset, splits=readable.splits, skipped=readable.skipped)
    record = _build_record(analysis, dataset, settings, diagnosis)
    images = RunImages.from_listing(prepared.listing, seen)
    return RunResults(analysis, record, diagnosis, images, dataset.skipped)


def _build_record(
    analysis: Analysis, dataset: Dataset, settings: Settings, diagnosis: Diagnosis | None
) -> Record:
    """The record without a model. `dataset` also lacks the images that failed in training."""
    prepared, source = analysis.prepared, analysis.source
    size, edge = (source.size, source.short_edge) if source else (QUALITIES["default"][1], None)
    preprocessing = Preprocessing(size, edge, prepared.value_ranges)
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
