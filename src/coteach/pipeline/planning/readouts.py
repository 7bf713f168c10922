"""Chooses the backbone's readouts."""

import numpy as np

from coteach.auditing.selection import select_blocks
from coteach.features.frozen import FrozenBackbone
from coteach.pipeline.planning.sample import Sample


def choose_readouts(
    sample: Sample, backbone: FrozenBackbone, keep_tokens: bool
) -> tuple[tuple[str, ...], int]:
    """Returns the readouts, and how many images were not in the cache. Their features are cached
    under those readouts too, so the test is the start of the first pass."""
    available, sample = backbone.available_readouts, sample.select_test()
    if len(available) == 1 or not sample.has_classes:
        return backbone.readouts, 0
    sample, features = sample.extract_features(backbone.select_readouts(available), keep_tokens)
    if not sample.has_classes:
        return backbone.readouts, 0
    blocks = np.split(features.values, len(available), 1)
    indices = select_blocks(blocks, sample.labels, sample.rows.get_group_ids())
    chosen = backbone.select_readouts([available[index] for index in indices])
    chosen.open_shards().add_shard(sample.rows.digests, np.hstack([blocks[n] for n in indices]))
    return chosen.readouts, features.computed
