"""Chooses the backbone, the image size and the readouts on a sample of the given labels."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coteach.auditing.selection import select_blocks, select_candidate
from coteach.config.readouts import OUTPUT
from coteach.data.dataset import DROPPED
from coteach.data.images import Preprocessing
from coteach.data.labels import normalise_label
from coteach.data.listing import Listing, Rows
from coteach.errors import UnreadableImageError
from coteach.features.extraction import Features, extract_features
from coteach.features.frozen import FrozenBackbone
from coteach.loaders.decoding import decode_item, prefetch_items
from coteach.pipeline.choices import get_or_make_choice

RULE_VERSION = 5  # Increment when the audit, or the selection of readouts or backbones, changes.
SAMPLE_SIZE = 1200
MIN_ADAPTATION_SIZE = 400  # Fewer images cannot show a gain.
EDGE_SAMPLE_SIZE = 15
MAX_CLASSES = 50  # Each needs some twenty images.


class Choice(NamedTuple):
    backbone_index: int
    readouts: list[str]


def choose_features(
    listing: Listing, backbones: Sequence[FrozenBackbone], keep_tokens: bool
) -> tuple[FrozenBackbone, int]:
    """One of `backbones`, with its readouts, and how many images it was run on. Review
    decisions are ignored, so that a retrain keeps the choice and the cached features."""
    sample, labels = draw_sample(listing)
    candidates = [backbone.select_readouts(backbone.available_readouts) for backbone in backbones]
    if sum(len(candidate.readouts) for candidate in candidates) == 1 or len(set(labels)) < 2:
        return backbones[0], 0
    feature_keys = [candidate.get_feature_key() for candidate in candidates]
    features: list[Features] = []
    keep_tokens &= len(sample) >= MIN_ADAPTATION_SIZE

    def choose() -> Choice:
        features.extend(
            extract_features(sample.sources, c, sample.digests, keep_tokens) for c in candidates
        )
        return _select_and_cache(sample, labels, features, candidates)

    choice = get_or_make_choice((RULE_VERSION, feature_keys), sample, labels, Choice, choose)
    chosen = backbones[choice.backbone_index].select_readouts(choice.readouts)
    return chosen, features[choice.backbone_index].computed if features else 0


def _select_and_cache(
    sample: Rows,
    labels: np.ndarray,
    features: Sequence[Features],
    candidates: Sequence[FrozenBackbone],
) -> Choice:
    rows = [row for row in range(len(sample)) if all(row not in f.unreadable for f in features)]
    sample, labels = sample.select(rows), labels[rows]
    if len(set(labels)) < 2:
        return Choice(0, [OUTPUT])
    groups, readouts, selected = sample.get_group_ids(), [], []
    for candidate, extracted in zip(candidates, features, strict=True):
        blocks = np.split(extracted.values[rows], len(candidate.readouts), 1)
        indices = select_blocks(blocks, labels, groups)
        readouts.append([candidate.readouts[index] for index in indices])
        selected.append(np.hstack([blocks[index] for index in indices]))
    best = select_candidate(selected, labels, groups) if len(candidates) > 1 else 0
    shards = candidates[best].select_readouts(readouts[best]).open_shards()
    shards.add_shard(sample.digests, selected[best])
    return Choice(best, readouts[best])


def extract_readable(
    sample: Rows, labels: np.ndarray, backbone: FrozenBackbone, keep_tokens: bool = False
) -> tuple[Rows, np.ndarray, Features]:
    """The sample, its labels and its features, without the images that fail to decode."""
    extracted = extract_features(sample.sources, backbone, sample.digests, keep_tokens)
    rows = np.delete(np.arange(len(sample)), list(extracted.unreadable)).tolist()
    features = Features(extracted.values[rows], {}, extracted.computed)
    return sample.select(rows), labels[rows], features


def are_images_large(listing: Listing, size: int) -> bool:
    """Whether most training images have an edge of at least `size` pixels."""
    edges, sources = [], draw_sample(listing, EDGE_SAMPLE_SIZE)[0].sources
    for item in prefetch_items(sorted(sources)):
        with contextlib.suppress(UnreadableImageError):
            edges.append(max(decode_item(item, Preprocessing(size), defer_resize=True)[0].shape))
    return 2 * sum(edge >= size for edge in edges) > len(edges)


def draw_sample(
    listing: Listing, size: int = SAMPLE_SIZE, max_classes: int = MAX_CLASSES
) -> tuple[Rows, np.ndarray]:
    """Distinct training images in digest order, so that most of them stay as data is added."""
    rows, classes, chosen = listing.rows, dict[str, int](), dict[bytes, tuple[int, int]]()
    for index in sorted(range(len(rows)), key=rows.digests.__getitem__):
        row = rows[index]
        if row.split == "train" and row.label and row.digest and row.problem in ("", DROPPED):
            label = classes.setdefault(
                normalise_label(row.label, listing.case_sensitive), len(classes)
            )
            if label < max_classes:
                chosen.setdefault(row.digest, (index, label))
            if len(chosen) == size:
                break
    return rows.select(i for i, _ in chosen.values()), np.array(
        [n for _, n in chosen.values()], int
    )
