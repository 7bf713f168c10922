"""Stage 2: frozen features for every image, and their index."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coteach import distributed
from coteach.auditing.archive import write_archive
from coteach.auditing.index import FeatureIndex
from coteach.config.readouts import AUTO
from coteach.config.settings import Settings
from coteach.errors import WeightsError
from coteach.features.cascade import Extractor
from coteach.features.frozen import FrozenBackbone, load_frozen_backbone
from coteach.pipeline.adaptation import AdapterBuilder
from coteach.pipeline.cascade import CascadeBuilder
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.selection import are_images_large, choose_features
from coteach.progress import logger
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


def embed_images(prepared: PreparedData, settings: Settings) -> tuple[PreparedData, Embedding]:
    """Also returns the data without the images that failed to decode."""
    # The labels before injected noise are an answer key, so they may not choose.
    may_choose = settings.readouts == AUTO and not settings.noise
    backbones = distributed.run_on_rank_zero(
        lambda: _load_backbones(prepared, settings, may_choose)
    )
    backbone, sample_count, listing = backbones[0], 0, prepared.dataset.listing
    if may_choose:
        backbone, sample_count = choose_features(listing, backbones, settings.may_adapt)
    elif settings.readouts != AUTO:
        backbone = backbone.select_readouts([settings.readouts])
    if settings.may_adapt:
        adapting = AdapterBuilder(backbone)
        backbone = adapting.build(listing, is_required=bool(settings.adapt))
        sample_count += adapting.computed_count
    extractor = Extractor(backbone)
    if names := settings.get_cascade_backbones():
        size = backbone.preprocessing.size
        builder = CascadeBuilder(
            backbone, lambda name: _load_backbone(name, size, prepared, settings)
        )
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
    index = distributed.run_on_rank_zero(
        lambda: FeatureIndex.build(indexed, measured_width=extractor.measured_width)
    )
    return prepared, Embedding(by_split, index, extractor, sample_count + features.computed)


def _load_backbones(
    prepared: PreparedData, settings: Settings, with_alternatives: bool
) -> list[FrozenBackbone]:
    """Those whose weights can be had, which is at least one."""
    first, size = _get_backbone_settings(settings).get_backbone_and_size()
    candidates, backbones, errors = [(first, size)], [], []
    if with_alternatives:
        candidates += [(name, size) for name in settings.get_alternative_backbones()]
        detail = settings.get_detail_backbone()
        if detail and are_images_large(prepared.dataset.listing, detail[1]):
            candidates.append(detail)
    for name, size in candidates:
        try:
            backbones.append(_load_backbone(name, size, prepared, settings))
        except WeightsError as error:
            errors.append(error)
    if not backbones:
        raise errors[0]
    for failure in errors:
        logger.warning(f"Going on with {' and '.join(b.name for b in backbones)} alone: {failure}.")
    return backbones


def _load_backbone(
    name: str, size: int | None, prepared: PreparedData, settings: Settings
) -> FrozenBackbone:
    own = _get_backbone_settings(settings)
    options = own.short_edge, own.precision, own.pretrained, settings.device
    return load_frozen_backbone(name, size, *options, prepared.value_ranges)


def _get_backbone_settings(settings: Settings) -> Settings:
    """A fine-tuning run needs features for the audit alone, which needs a pretrained backbone."""
    if settings.mode == "frozen":
        return settings
    from coteach.models.backbones import PAPER_BACKBONES

    if not settings.pretrained or settings.backbone in PAPER_BACKBONES:
        return Settings(quality=settings.quality)
    return Settings(
        quality=settings.quality, backbone=settings.backbone, image_size=settings.image_size
    )
