"""Finds the copies of new rows among the fitted ones."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import list_blocks, normalise_norms
from coteach.auditing.config import AuditConfig
from coteach.auditing.duplicates import IDENTICAL_DISTANCE
from coteach.auditing.neighbours import Neighbours


@dataclass(frozen=True)
class KnownRows:
    """Field names are stored keys."""

    features: np.ndarray
    rows: np.ndarray  # among the fitted ones
    whitening: np.ndarray | None

    def find_copies(
        self, scaled: np.ndarray, neighbours: Neighbours, config: AuditConfig
    ) -> np.ndarray:
        """Return each row's copy among the fitted rows, or −1, by the criterion of
        `CopyGraph.find_copies`."""
        result = np.full(len(scaled), -1)
        if (whitening := self.whitening) is None:
            return result
        for block in list_blocks(len(scaled)):
            rows = neighbours.rows[block]
            known = normalise_norms(self.features[rows].astype(np.float32) @ whitening)
            distances = 1 - np.einsum(
                "nkd,nd->nk", known, normalise_norms(scaled[block] @ whitening)
            )
            nearest = rows[np.arange(len(rows)), distances.argmin(1)]
            distances.sort()
            close, farther = distances[:, :-1].clip(IDENTICAL_DISTANCE), distances[:, 1:]
            is_gap = (close <= config.max_copy_distance) & (close * config.copy_gap <= farther)
            is_copy = is_gap.any(1) | (distances[:, 0] <= IDENTICAL_DISTANCE)
            result[block] = np.where(is_copy, self.rows[nearest], -1)
        return result
