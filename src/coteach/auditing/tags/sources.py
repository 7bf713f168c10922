"""Each pair's logits: from the features, from the image's other tags, and from the tag's name."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from coteach.auditing.arrays import list_blocks, take_sample
from coteach.auditing.folds import FOLD_COUNT
from coteach.auditing.matrix import Matrix

# Multiples of the features' width. Each tag takes the one with the least held-out error.
PENALTIES = (0.1, 0.4, 1.6, 6.4)
TAG_PENALTY = 10  # on the regression of one tag on the others


@dataclass(frozen=True)
class Linear:
    """Field names, here and below, are stored keys."""

    weights: np.ndarray
    intercept: np.ndarray

    def apply(self, inputs: Matrix) -> np.ndarray:
        blocks = [inputs[block] @ self.weights for block in list_blocks(len(inputs))]
        return np.asarray(np.concatenate(blocks) + self.intercept, np.float32)


class FoldRidge:
    """A ridge regression without each fold. The features are factorised once, for all tags."""

    def __init__(self, features: Matrix, folds: np.ndarray) -> None:
        self.features, self.width = features, features.shape[1]
        self.mean = take_sample(features).mean(0)
        self.fold_rows = [np.flatnonzero(folds == fold) for fold in range(FOLD_COUNT)]
        grams = [self._multiply(rows, None) for rows in self.fold_rows]
        total, identity = np.sum(grams, 0), np.eye(self.width, dtype=np.float32)
        self.factors = [
            [linalg.cho_factor(total - gram + p * self.width * identity) for p in PENALTIES]
            for gram in grams
        ]

    def fit(self, targets: np.ndarray) -> tuple[np.ndarray, Linear]:
        """Return the held-out predictions, and the mean of the folds' models."""
        centred = targets - (offset := targets.mean(0))
        products = [self._multiply(rows, centred) for rows in self.fold_rows]
        total = np.sum(products, 0)
        weights = np.array(
            [
                [linalg.cho_solve(factor, total - product) for factor in factors]
                for factors, product in zip(self.factors, products, strict=True)
            ]
        )  # (folds, penalties, width, tags)
        predicted = np.empty((len(PENALTIES), *targets.shape), np.float32)
        for rows, fold_weights in zip(self.fold_rows, weights, strict=True):
            for block in (rows[b] for b in list_blocks(len(rows))):
                predicted[:, block] = (self.features[block] - self.mean) @ fold_weights
        # The calibration rescales each tag, so what counts is the correlation.
        norms = np.sqrt(np.einsum("pnt,pnt->pt", predicted, predicted)) + 1e-12
        best, tags = (
            (np.einsum("pnt,nt->pt", predicted, centred) / norms).argmax(0),
            np.arange(len(offset)),
        )
        chosen = weights.mean(0)[best, :, tags].T
        return predicted[best, :, tags].T + offset, Linear(chosen, offset - self.mean @ chosen)

    def _multiply(self, rows: np.ndarray, right: np.ndarray | None) -> np.ndarray:
        """Return Xᵀ `right` over `rows` of the centred features X, or XᵀX."""
        total = np.zeros((self.width, self.width if right is None else right.shape[1]), np.float32)
        for block in (rows[b] for b in list_blocks(len(rows))):
            values = self.features[block] - self.mean
            total += values.T @ (values if right is None else right[block])
        return total


def fit_cooccurrence(residuals: np.ndarray) -> np.ndarray:
    """Return the weights that predict each tag's residual from the other tags' residuals.

    The residuals are what the features leave unexplained. One inverse gives every tag's ridge
    regression, and its zero diagonal keeps a tag from predicting itself. Negative weights are
    dropped: they also arise where one tag is mistaken for another, and would explain that away.
    """
    precision = np.linalg.inv(residuals.T @ residuals + TAG_PENALTY * np.eye(residuals.shape[1]))
    weights = np.eye(len(precision)) - precision / precision.diagonal()
    return np.asarray(weights.clip(0), np.float32)
