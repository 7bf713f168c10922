"""Fits a cascade's gate and its imputation."""

import numpy as np

from coteach.auditing.arrays import compute_whitening, sum_by_label
from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.discriminant import Mahalanobis
from coteach.auditing.scaling import Scaling, fit_scaling
from coteach.data.listing import Rows
from coteach.features.cascade.model import AffineMap, Cascade, Gate, compute_margins
from coteach.features.extraction import extract_features
from coteach.features.frozen import FrozenBackbone

# The imputation also learns from a few images of each class, or it would not know the easy ones.
EXAMPLES_PER_CLASS, MAX_EXAMPLE_COUNT = 5, 200


def fit_cascade(
    large: FrozenBackbone, share: float, sample: Rows, features: np.ndarray, labels: np.ndarray
) -> Cascade:
    """`features` are the small backbone's, and `labels` are those that its audit corrected."""
    gate = fit_gate(features, labels, share)
    rows = np.union1d(np.flatnonzero(gate.find_uncertain(features)), select_examples(labels))
    measured = sample.select(rows.tolist())
    values = extract_features(measured.sources, large, measured.digests).values
    return Cascade(large.request.absolute_name, gate, fit_imputation(features[rows], values), share)


def assign_cells(features: np.ndarray) -> np.ndarray:
    """Stands in for labels where there are none: each row's most similar among the first rows."""
    scaled = fit_scaling(features).transform(features)
    return np.asarray((scaled @ scaled[: MAX_EXAMPLE_COUNT // EXAMPLES_PER_CLASS].T).argmax(1))


def select_examples(labels: np.ndarray) -> np.ndarray:
    """Return the first rows of each label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    count = min(int((ranks < EXAMPLES_PER_CLASS).sum()), MAX_EXAMPLE_COUNT)
    return order[np.argsort(ranks, kind="stable")[:count]]


def fit_gate(features: np.ndarray, labels: np.ndarray, share: float) -> Gate:
    """Fit linear discriminant analysis, with a margin under which `share` of the rows lie."""
    labels, scaling = np.unique(labels, return_inverse=True)[1], fit_scaling(features)
    scaled = (features - scaling.mean) / scaling.deviation
    means = sum_by_label(scaled, labels, int(labels.max()) + 1) / np.bincount(labels)[:, None]
    metric = Mahalanobis.fit(scaled - means[labels], means, DEFAULT_CONFIG.covariance_shrinkage)
    classifier = _build_unscaled_map(*metric.compute_discriminant(), scaling)
    return Gate(classifier, float(np.quantile(compute_margins(classifier.apply(features)), share)))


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
