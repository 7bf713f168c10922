"""Harder data made from the benchmark sets' images: weak features."""

import functools
import io
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import parse_column
from benchmarks.on_features import Arrays
from coteach.config.settings import DINOV2_SMALL, QUALITIES
from coteach.data.sources import Source, read_bytes
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone

WEAK_TRAINING_COUNT, WEAK_TEST_COUNT = 6000, 500
# By name: the backbone, the image size, and the JPEG quality, if the images are encoded again.
WEAK_FEATURES = {
    "ResNet-18": ("resnet18.a1_in1k", 128, None),
    "84 pixels": (DINOV2_SMALL, 84, None),
    "JPEG 30": (*QUALITIES["default"], 30),
}


def open_images(sources: Sequence[Source]) -> Iterable[Image.Image]:
    return (Image.open(io.BytesIO(read_bytes(source))).convert("RGB") for source in sources)


def embed_images(
    images: Iterable[Image.Image], quality: int = 90, backbone: tuple[str, int] | None = None
) -> np.ndarray:
    """The features of `images` as JPEG files. The cache knows them by content."""
    with tempfile.TemporaryDirectory() as directory:
        sources = []
        for index, image in enumerate(images):
            image.save(path := Path(directory, f"{index}.jpg"), quality=quality)
            sources.append(Source(str(path)))
        frozen = load_frozen_backbone(*(backbone or QUALITIES["default"]))
        return extract_features(sources, frozen).values


@functools.cache
def _load_weak_features(set_name: str, variant: str) -> np.ndarray:
    sources = parse_column(f"{set_name}:clean").read("train").train.sources
    sources = sources[: WEAK_TRAINING_COUNT + WEAK_TEST_COUNT]
    name, size, quality = WEAK_FEATURES[variant]
    if quality:
        return embed_images(open_images(sources), quality, (name, size))
    return extract_features(sources, load_frozen_backbone(name, size)).values


def load_weak_arrays(spec: str, variant: str) -> Arrays:
    """The first training images, with the next ones as the test set."""
    column, features = parse_column(spec), _load_weak_features(spec.split(":")[0], variant)
    train, test = slice(WEAK_TRAINING_COUNT), slice(WEAK_TRAINING_COUNT, len(features))
    labels, true_labels = column.read_labels(), column.read_true_labels()
    return Arrays(
        features[train], labels[train], true_labels[train], features[test], true_labels[test]
    )
