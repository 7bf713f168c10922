"""Two frozen backbones and the cascade between them, as one source of features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.cascade import Cascade
from coteach.data.sources import Source
from coteach.features.extraction import Features, allocate_features, extract_features
from coteach.features.frozen import FrozenBackbone


@dataclass(frozen=True)
class Extractor:
    """`backbone` alone, or followed by a cascade's large backbone at the same input size."""

    backbone: FrozenBackbone
    cascade: Cascade | None = None
    large_backbone: FrozenBackbone | None = None

    @property
    def measured_width(self) -> int | None:
        return self.backbone.frozen_width if self.cascade or self.backbone.adapter else None

    @property
    def runs_graph(self) -> bool:
        """Whether the features are exactly those that the run's `model.onnx` computes."""
        return all(b.runs_graph for b in (self.backbone, self.large_backbone) if b)

    def switch_to_graph(self) -> Self:
        large = self.large_backbone and self.large_backbone.switch_to_graph()
        return replace(self, backbone=self.backbone.switch_to_graph(), large_backbone=large)

    def get_graph(self) -> bytes:
        """ONNX, from `pixels` to `features`. With a cascade it takes one image at a time."""
        if not (self.cascade and self.large_backbone):
            return self.backbone.get_graph()
        from coteach.features.cascade_graph import join_graphs

        return join_graphs(self.backbone.get_graph(), self.large_backbone.get_graph(), self.cascade)

    def extract_features(
        self, sources: Sequence[Source], digests: Sequence[bytes] | None = None
    ) -> Features:
        small = extract_features(sources, self.backbone, digests)
        if not (self.cascade and self.large_backbone):
            return small
        width, is_uncertain = self.backbone.width, np.zeros(len(sources), bool)
        values = allocate_features(len(sources), width + self.large_backbone.width)
        for block in list_blocks(len(sources)):
            values[block, :width] = features = small.values[block]
            values[block, width:] = self.cascade.imputation.apply(features)
            is_uncertain[block] = self.cascade.gate.find_uncertain(features)
        is_uncertain[list(small.unreadable)] = False
        rows = np.flatnonzero(is_uncertain).tolist()
        large = extract_features(
            [sources[row] for row in rows],
            self.large_backbone,
            digests and [digests[row] for row in rows],
        )
        values[rows, width:] = large.values
        unreadable = {rows[index]: reason for index, reason in large.unreadable.items()}
        return Features(values, small.unreadable | unreadable, small.computed)
