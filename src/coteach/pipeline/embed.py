"""Frozen features for every image, and their index."""

from dataclasses import dataclass, replace

import numpy as np

from coteach.auditing.index import FeatureIndex
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.features.extractor import Extractor, build_extractor
from coteach.pipeline.class_names import ClassNames, embed_class_names, parse_descriptions
from coteach.pipeline.planning.draft import draft_plan
from coteach.pipeline.planning.planner import RunOrigin, plan_features
from coteach.pipeline.prepare import PreparedData


@dataclass(frozen=True)
class FeatureSet:
    features: dict[str, np.ndarray]  # by split, unscaled
    index: FeatureIndex  # of the training split; of all the splits, against a reference run


@dataclass(frozen=True)
class Embedding(FeatureSet):
    extractor: Extractor
    computed_count: int  # of images that were not in the cache
    class_names: ClassNames | None


def embed_images(
    prepared: PreparedData, settings: Settings, runtime: Runtime, origin: RunOrigin | None
) -> tuple[PreparedData, Embedding]:
    """Returns the data without the images that failed to decode, and its features."""
    dataset, value_ranges = prepared.dataset, prepared.value_ranges
    settings = settings.get_feature_settings()
    renames = prepared.decisions.resolution.renames
    descriptions = parse_descriptions(settings, dataset.outputs, renames)
    fixed_plan = origin.stored_plan if origin and origin.is_fixed else None
    draft, names, count = fixed_plan or draft_plan(settings), None, 0
    if settings.class_names:
        names = embed_class_names(dataset.outputs, descriptions, draft)
    precision = draft.precision if fixed_plan else settings.precision
    extractor = build_extractor(draft, replace(runtime, precision=precision), value_ranges)
    if not fixed_plan:
        extractor, count = plan_features(dataset.listing, settings, extractor, origin)
    return embed_with_extractor(prepared, settings, extractor, names, count)


def embed_with_extractor(
    prepared: PreparedData,
    settings: Settings,
    extractor: Extractor,
    names: ClassNames | None = None,
    sample_count: int = 0,
) -> tuple[PreparedData, Embedding]:
    sources = [source for samples in prepared.dataset.splits.values() for source in samples.sources]
    digests = [d for samples in prepared.dataset.splits.values() for d in samples.rows.digests]
    features = extractor.extract_features(sources, digests)
    values = features.values
    if features.unreadable:
        unreadable = {sources[row]: reason for row, reason in features.unreadable.items()}
        prepared = prepared.drop_unreadable(unreadable, settings)
        values = features.compact_rows()
    by_split = prepared.dataset.divide_by_split(values)
    indexed = values if prepared.reference_classes else by_split["train"]
    index = FeatureIndex.build(indexed, measured_width=extractor.measured_width)
    return prepared, Embedding(by_split, index, extractor, sample_count + features.computed, names)
