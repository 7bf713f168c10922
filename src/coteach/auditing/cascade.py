"""A cascade: a large backbone's features for the images on which a small one is uncertain.

For the other images they are imputed from the small backbone's, so every row has the same columns
and one model serves them all. The gate reads the image alone, never its label.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import compute_whitening, sum_by_label
from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.discriminant import Mahalanobis
from coteach.auditing.scaling import Scaling, convert_to_float32, fit_scaling
from coteach.auditing.selection import correct_labels

MIN_SHARE, MAX_SHARE = 0.1, 0.25  # of the images, for the large backbone
SHARE_PER_ERROR = 2.5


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
        return _compute_margins(self.classifier.apply(features)) < self.min_margin


@dataclass(frozen=True)
class Cascade:
    """Field names, here and in the fields' types, are the stored keys."""

    backbone: str  # the large one
    gate: Gate
    imputation: AffineMap


class FittedGate(NamedTuple):
    gate: Gate
    labels: np.ndarray  # as corrected
    is_needed: bool  # False where the small backbone makes few errors, or predicts nothing


def fit_gate(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> FittedGate:
    """Fit linear discriminant analysis to the labels as an audit corrects them. The share of rows
    that the gate selects is proportional to the audit's held-out error rate."""
    auditor, corrected, error_rate = correct_labels(features, labels, groups)
    share, labels = SHARE_PER_ERROR * error_rate, np.unique(corrected, return_inverse=True)[1]
    scaling = fit_scaling(features)
    scaled = (features - scaling.mean) / scaling.deviation
    means = sum_by_label(scaled, labels, int(labels.max()) + 1) / np.bincount(labels)[:, None]
    metric = Mahalanobis.fit(scaled - means[labels], means, DEFAULT_CONFIG.covariance_shrinkage)
    classifier = _build_unscaled_map(*metric.compute_discriminant(), scaling)
    margins = _compute_margins(classifier.apply(features))
    min_margin = float(np.quantile(margins, np.clip(share, MIN_SHARE, MAX_SHARE)))
    is_needed = bool(auditor.informed_ and share >= MIN_SHARE)
    return FittedGate(Gate(classifier, min_margin), labels, is_needed)


def fit_imputation(small: np.ndarray, large: np.ndarray) -> AffineMap:
    """Fit a ridge regression of `large` on `small`."""
    scaling, mean = fit_scaling(small), large.mean(0, dtype=np.float32)
    scaled = (small - scaling.mean) / scaling.deviation
    whitening = compute_whitening(scaled, DEFAULT_CONFIG.covariance_shrinkage)
    weights = whitening @ (whitening.T @ (scaled.T @ (large - mean) / len(scaled)))
    return _build_unscaled_map(weights, mean, scaling)


def _build_unscaled_map(weights: np.ndarray, intercept: np.ndarray, scaling: Scaling) -> AffineMap:
    """Convert an affine map of standardised features to one of the features themselves."""
    weights = weights / scaling.deviation[:, None]
    intercept = intercept - scaling.mean @ weights
    return AffineMap(np.ascontiguousarray(weights, np.float32), intercept.astype(np.float32))


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    top = np.partition(scores, -2, 1)
    return np.asarray(top[:, -1] - top[:, -2])
