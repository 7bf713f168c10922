"""Frozen features for every image, and their index."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coteach.auditing.archive import write_archive
from coteach.auditing.index import FeatureIndex
from coteach.config.readouts import AUTO
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.features.cascade import Extractor
from coteach.features.frozen import load_frozen_backbone
from coteach.pipeline.adaptation import AdapterBuilder
from coteach.pipeline.cascade import CascadeBuilder
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.selection import choose_features
from coteach.pipeline.weights import may_choose_features, resolve_candidates
from coteach.storage import schema
from coteach.storage.record import FeatureSource


@dataclass(frozen=True)
class FeatureSet:
    features: dict[str, np.ndarray]  # by split, unscaled
    index: FeatureIndex  # of the training split; of all the splits, against a reference run


@dataclass(frozen=True)
class Embedding(FeatureSet):
    extractor: Extractor
    computed_count: int  # of images that were not in the cache

    def describe_source(self) -> FeatureSource:
        backbone, cascade = self.extractor.backbone, self.extractor.cascade
        return FeatureSource(
            backbone.request.absolute_name,
            backbone.preprocessing.size,
            backbone.preprocessing.short_edge,
            "auto" if backbone.request.try_int8 else "float32",
            backbone.request.pretrained,
            backbone.readouts,
            cascade.backbone if cascade else None,
            backbone.adapter is not None,
        )

    def save_extractor(self, directory: Path) -> None:
        if adapter := self.extractor.backbone.adapter:
            write_archive(directory / schema.ADAPTER, adapter)
        if cascade := self.extractor.cascade:
            write_archive(directory / schema.CASCADE, cascade)


def embed_images(
    prepared: PreparedData, settings: Settings, runtime: Runtime
) -> tuple[PreparedData, Embedding]:
    """Returns the data without the images that failed to decode, and its features."""
    listing = prepared.dataset.listing
    candidates = resolve_candidates(listing, settings)
    load_backbone = functools.partial(
        load_frozen_backbone,
        runtime=replace(runtime, precision=candidates.settings.precision),
        pretrained=candidates.settings.pretrained,
        short_edge=candidates.settings.short_edge,
        value_ranges=prepared.value_ranges,
    )
    backbones = [load_backbone(name, size) for name, size in candidates.backbones]
    backbone, sample_count = backbones[0], 0
    if may_choose_features(settings):
        backbone, sample_count = choose_features(listing, backbones, settings.may_adapt)
    elif settings.readouts != AUTO:
        backbone = backbone.select_readouts([settings.readouts])
    if settings.may_adapt:
        adapting = AdapterBuilder(backbone)
        backbone = adapting.build(listing, is_required=bool(settings.adapt))
        sample_count += adapting.computed_count
    extractor = Extractor(backbone)
    if names := candidates.cascade_backbones:
        size = backbone.preprocessing.size
        builder = CascadeBuilder(backbone, lambda name: load_backbone(name, size))
        extractor = builder.build(listing, names, settings.has_named_cascade)
        sample_count += builder.computed_count
    return embed_with_extractor(prepared, settings, extractor, sample_count)


def embed_with_extractor(
    prepared: PreparedData, settings: Settings, extractor: Extractor, sample_count: int = 0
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
    return prepared, Embedding(by_split, index, extractor, sample_count + features.computed)
