"""A classifier made of class embeddings, such as those of the class names. It does not learn from
the labels, so it is evidence against a mistake that is made consistently."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.index import FeatureIndex
from coteach.auditing.matrix import Matrix


@dataclass(frozen=True)
class ZeroShot:
    """An affine map of scaled features to logits. Field names are stored keys."""

    weights: np.ndarray
    intercept: np.ndarray
    share: float  # its prior share of the audit's blend

    def compute_logits(self, scaled: Matrix) -> np.ndarray:
        blocks = [scaled[block] @ self.weights for block in list_blocks(len(scaled))]
        return np.asarray(np.concatenate(blocks) + self.intercept)


def fit_zero_shot(
    index: FeatureIndex, embeddings: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> ZeroShot | None:
    """`embeddings` has a row for each class, in the space of the unscaled features."""
    weights = (embeddings * index.scaling.deviation).T.astype(np.float32)
    return ZeroShot(weights, (embeddings @ index.scaling.mean).astype(np.float32), 0.5)
