"""A cascade's features for a list of images."""

from collections.abc import Sequence

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.data.sources import Source
from coteach.features.cascade.model import Cascade
from coteach.features.extraction import Features, allocate_features, extract_features
from coteach.features.frozen import FrozenBackbone


def append_features(
    small: Features,
    cascade: Cascade,
    large_backbone: FrozenBackbone,
    sources: Sequence[Source],
    digests: Sequence[bytes] | None,
) -> Features:
    """Return `small`, followed by the large backbone's features, measured or imputed."""
    width, is_measured = small.values.shape[1], np.ones(len(sources), bool)
    values = allocate_features(len(sources), width + large_backbone.width)
    for block in list_blocks(len(sources)):
        values[block, :width] = features = small.values[block]
        if cascade.gate and cascade.imputation:
            values[block, width:] = cascade.imputation.apply(features)
            is_measured[block] = cascade.gate.find_uncertain(features)
    is_measured[list(small.unreadable)] = False
    rows = np.flatnonzero(is_measured).tolist()
    large = extract_features(
        [sources[row] for row in rows], large_backbone, digests and [digests[row] for row in rows]
    )
    values[rows, width:] = large.values
    unreadable = {rows[index]: reason for index, reason in large.unreadable.items()}
    return Features(values, small.unreadable | unreadable, small.computed)
