"""The result of adapting a backbone's upper blocks, as it is stored."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coteach import cache


@dataclass(frozen=True)
class Adapter:
    """Two copies of the blocks, each trained on half of the images. Field names are stored keys."""

    weights: dict[str, np.ndarray]  # of `models.adaptation.AdaptedFeatures`
    digests: np.ndarray  # of those images
    held_out: np.ndarray  # their features, from the copy that did not train on them

    @functools.cached_property
    def key(self) -> str:
        content = b"".join(values.tobytes() for values in self.weights.values())
        return cache.compute_digest(content).hex()

    def insert_held_out(self, values: np.ndarray, rows: Mapping[bytes, Sequence[int]]) -> None:
        """Overwrite the last columns of the trained images, to prevent label leakage."""
        for digest, features in zip(self.digests.tolist(), self.held_out, strict=True):
            values[rows.get(digest, []), -len(features) :] = features
