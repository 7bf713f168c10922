"""The structures that depend on the features alone, which audits and training runs share."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coteach.auditing.config import DEFAULT_CONFIG, AuditConfig
from coteach.auditing.duplicates import CopyGraph, merge_groups
from coteach.auditing.matrix import Matrix
from coteach.auditing.neighbours import Neighbours, find_neighbours
from coteach.auditing.scaling import Scaling, fit_scaling


@dataclass(frozen=True)
class FeatureIndex:
    scaling: Scaling
    scaled: Matrix
    neighbours: Neighbours
    copies: CopyGraph

    @classmethod
    def build(
        cls,
        features: np.ndarray,
        config: AuditConfig = DEFAULT_CONFIG,
        measured_width: int | None = None,
    ) -> Self:
        scaling = fit_scaling(features, measured_width)
        scaled = scaling.view_scaled(features)
        neighbours = find_neighbours(scaled)
        copies = CopyGraph.build(scaled, neighbours, config, measured_width)
        return cls(scaling, scaled, neighbours, copies)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the index of the distinct, sorted `rows`. `copies` still covers all rows."""
        if len(rows) == len(self.scaled):
            return self
        scaled = self.scaled[rows]
        return replace(self, scaled=scaled, neighbours=find_neighbours(scaled))

    def find_groups(self, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return an id for each row, shared by rows that must stay on one side of every split:
        copies, frames of one scene, and members of one of `groups`."""
        return merge_groups(groups, self.copies.find_scenes(labels))
