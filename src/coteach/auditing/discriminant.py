"""Linear discriminant analysis: from the class means, or from held-out ridge predictions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coteach.auditing.arrays import compute_whitening, list_blocks
from coteach.auditing.matrix import Matrix


@dataclass(frozen=True)
class Mahalanobis:
    """The distance to the nearest class mean, under the covariance within the classes."""

    whitening: np.ndarray
    means: np.ndarray  # whitened

    @classmethod
    def fit(
        cls, residuals: np.ndarray, means: np.ndarray, shrinkage: float, width: int | None = None
    ) -> Self:
        whitening = compute_whitening(residuals, shrinkage, width)
        return cls(whitening, means @ whitening)

    def compute_discriminant(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and the intercept of the logits, which are minus half the squared
        distances up to a constant for each row."""
        return self.whitening @ self.means.T, self._compute_intercept()

    def measure(self, features: Matrix, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance of each of `rows` to its nearest class mean, and that class."""
        distances, nearest = np.empty(len(rows), np.float32), np.empty(len(rows), np.int64)
        for block in list_blocks(len(rows)):
            whitened = features[rows[block]] @ self.whitening
            nearest[block] = (whitened @ self.means.T + self._compute_intercept()).argmax(1)
            distances[block] = np.linalg.norm(whitened - self.means[nearest[block]], axis=1)
        return distances, nearest

    def _compute_intercept(self) -> np.ndarray:
        return np.asarray(-(self.means**2).sum(1) / 2)


def derive_discriminant(explained: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the affine map from a linear ridge's predictions to the discriminant's logits, by the
    Woodbury identity. `explained` is the sum of each class's predictions."""
    explained, counts = (explained + explained.T) / 2, sizes + 0.5
    mixing = sizes.sum() * np.linalg.inv(np.diag(counts) - explained)
    intercept = -(explained * mixing.T).sum(1) / counts / 2
    return mixing.astype(np.float32), intercept.astype(np.float32)
