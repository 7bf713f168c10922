"""`coteach.audit`: the findings of a run, with no model. It imports torch only to convert a
backbone, or to use a GPU."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from coteach.api.run import Run
from coteach.auditing.index import FeatureIndex
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.config.settings import QUALITIES, Settings
from coteach.data.images import Preprocessing
from coteach.data.listing import ReadOptions
from coteach.errors import CoteachError, format_names, format_parameter
from coteach.files import expand_path
from coteach.pipeline.audit import audit_labels
from coteach.pipeline.decisions import Corrections
from coteach.pipeline.diagnose import diagnose_data
from coteach.pipeline.duplicates import find_duplicates
from coteach.pipeline.embed import Embedding, FeatureSet, embed_images, embed_with_extractor
from coteach.pipeline.given_arrays import GivenArray, read_array
from coteach.pipeline.prepare import PreparedData, prepare_data
from coteach.pipeline.publish import build_record, publish_run
from coteach.pipeline.read import Data, read_data
from coteach.pipeline.reference import ReferenceRun
from coteach.pipeline.scoring import score_splits
from coteach.storage import schema
from coteach.storage.directory import check_outside_data, get_default_directory, lock_run_directory
from coteach.storage.identity import build_identity


def audit(
    data: Data | Any,
    out: str | Path | None = None,
    *,
    reference_run: str | Path | Run | None = None,
    features: Any = None,
    probabilities: Any = None,
    corrections: Corrections | None = None,
    overwrite: bool = False,
    **overrides: Unpack[SettingKeywords],
) -> Run:
    """Find the wrong labels in every split of `data`, and write a run directory with no model.

    Args:
        data: As for `train`. With `features` or `probabilities` it may be the labels alone.
        out: The run directory; by default the next free one of runs/NAME, runs/NAME-2…
        reference_run: An earlier run or audit, by which to judge `data` as a new batch.
        features: Your own embeddings, a row for each row of `data`: an array, `.npy` or Parquet.
        probabilities: Your own out-of-sample class probabilities, likewise.
        corrections: Reviewed labels: a dict, or a table or frame with `image` and `label`.
        overwrite: Replace a finished run in `out`, keeping its corrections.
        **overrides: The fields of `coteach.Settings` that concern reading and features.
    """
    settings, out = load_settings(**overrides), expand_path(out) if out else None
    if not settings.audit or settings.noise or settings.finetune:
        raise CoteachError("audit, noise and finetune are settings of train, not of audit")
    sources = {"features": features, "probabilities": probabilities}
    given = {
        name: read_array(source, name) for name, source in sources.items() if source is not None
    }
    options = replace(ReadOptions.from_settings(settings), need_images=not given)
    reference = None
    if reference_run is not None:
        path = (
            reference_run.directory
            if isinstance(reference_run, Run)
            else expand_path(reference_run)
        )
        if out and out.resolve() == path.resolve():
            raise CoteachError(f"{format_parameter('out')} would replace the reference run")
        reference = ReferenceRun.load(path)
        options = options.inherit(
            reference.record.data.columns,
            reference.record.settings,
            reference.record.data.case_sensitive,
        )
    listing = read_data(data, options)
    if not listing.has_images:
        listing = next(iter(given.values())).identify_rows(listing)
    check_outside_data(listing.path, out)
    prepared = prepare_data(
        listing, settings, corrections, out, reference.record if reference else None
    )
    identity = build_identity(settings, str(listing.path)) | {"command": "audit"}
    with lock_run_directory(
        out, get_default_directory(listing.path), identity, overwrite
    ) as directory:
        _write_audit(directory, prepared, settings, reference, given)
    run = Run(directory)
    run.update_report()  # An earlier spot check carries over.
    return run


def _write_audit(
    directory: Path,
    prepared: PreparedData,
    settings: Settings,
    reference: ReferenceRun | None,
    given: dict[str, GivenArray],
) -> None:
    features: FeatureSet | None
    probabilities: dict[str, np.ndarray] = {}
    if given:
        features, probabilities = _align_arrays(prepared, given, reference)
    elif reference:
        extractor = reference.load_extractor(settings.device, prepared.value_ranges)
        prepared, features = embed_with_extractor(prepared, settings, extractor)
    else:
        prepared, features = embed_images(prepared, settings)
        features.save_extractor(directory / schema.RESULTS)
    dataset, index = prepared.dataset, features.index if features else None
    if reference:
        auditor = reference.auditor
    else:
        auditor = audit_labels(dataset, index, settings.seed, probabilities.get("train"))
        auditor.rename_classes(dataset.classes).save(directory / schema.RESULTS / schema.AUDITOR)
    by_split = score_splits(dataset, auditor, features, probabilities, is_fitted=not reference)
    if not by_split:
        raise CoteachError(
            "no label is a class of the reference run: this data has "
            f"{format_names(dataset.unseen)}, and that run {format_names(dataset.classes)}"
        )
    duplicates = find_duplicates(dataset, features)
    if reference:
        duplicates = duplicates.add_known_images(reference.find_known_images(dataset, by_split))
    source = features.describe_source() if isinstance(features, Embedding) else None
    reference_path = str(reference.directory) if reference else None
    diagnosis = diagnose_data(dataset, auditor, by_split, duplicates, source, reference_path)
    size, short_edge = (
        (source.size, source.short_edge) if source else (QUALITIES["default"][1], None)
    )
    preprocessing = Preprocessing(size, short_edge, prepared.value_ranges)
    record = build_record(prepared, dataset, settings, preprocessing, diagnosis, source)
    publish_run(directory, record, prepared, dataset, duplicates, diagnosis)


def _align_arrays(
    prepared: PreparedData, given: dict[str, GivenArray], reference: ReferenceRun | None
) -> tuple[FeatureSet | None, dict[str, np.ndarray]]:
    listing, dataset, features, probabilities = prepared.listing, prepared.dataset, None, {}
    if array := given.get("features"):
        by_split = dataset.divide_by_split(values := array.align_rows(listing, dataset))
        features = FeatureSet(
            by_split, FeatureIndex.build(values if reference else by_split["train"])
        )
    if array := given.get("probabilities"):
        array = array.align_classes(
            dataset.classes, () if listing.is_ordered else listing.class_order
        )
        probabilities = dataset.divide_by_split(array.align_rows(listing, dataset))
    return features, probabilities
