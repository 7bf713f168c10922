"""A cascade as it is stored. Field names are the stored keys."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coteach.auditing.scaling import convert_to_float32


class AffineMap(NamedTuple):
    weights: np.ndarray
    intercept: np.ndarray

    def apply(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(convert_to_float32(features) @ self.weights + self.intercept)


@dataclass(frozen=True)
class Gate:
    classifier: AffineMap
    min_margin: float  # between the two highest scores, for an image to stay with the small model

    def find_uncertain(self, features: np.ndarray) -> np.ndarray:
        return compute_margins(self.classifier.apply(features)) < self.min_margin


@dataclass(frozen=True)
class Cascade:
    """Without a gate, every image goes through the large backbone."""

    backbone: str  # the large one
    gate: Gate | None = None
    imputation: AffineMap | None = None
    share: float | None = None  # of the training images that go through it; None in format 2


def compute_margins(scores: np.ndarray) -> np.ndarray:
    top = np.partition(scores, -2, 1)
    return np.asarray(top[:, -1] - top[:, -2])
