"""Fits the outlier model, and sets its scales and threshold from held-out rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import invert_factor, list_blocks, map_parallel, sum_by_label
from coteach.auditing.config import AuditConfig
from coteach.auditing.discriminant import Mahalanobis
from coteach.auditing.index import FeatureIndex
from coteach.auditing.isolation import EXCLUDED_WEIGHT, select_evenly, weigh_rows
from coteach.auditing.outliers import Doubt, OutlierModel

MIN_ROW_COUNT, MAX_FITTED_ROWS = 20, 5000
FOLD_COUNT = 5
MIN_RELATIVE_SPREAD = 0.03  # of the median distance
EMPTY_CLASS_MEAN = 100  # so far from every scaled row that the class is never the nearest
NORMAL_QUARTILE = 0.675  # in standard deviations

type Classifier = tuple[np.ndarray, np.ndarray]  # the weights and the intercept


class _CrossFit(NamedTuple):
    """The models of all rows, and each row's values under the models without its fold."""

    metric: Mahalanobis
    classifier: Classifier
    distances: np.ndarray
    nearest: np.ndarray
    confidences: np.ndarray  # the classifier's largest output


def fit_outlier_model(
    index: FeatureIndex,
    labels: np.ndarray,
    posterior: np.ndarray,
    predicted: np.ndarray,
    groups: np.ndarray,
    config: AuditConfig,
) -> tuple[OutlierModel | None, np.ndarray]:
    """Return the model and the training rows' held-out scores, or None and zeros under
    `MIN_ROW_COUNT` labelled rows. `posterior` and the held-out `predicted` are the audit's."""
    is_labelled, class_count = labels >= 0, posterior.shape[1]
    if is_labelled.sum() < MIN_ROW_COUNT:
        return None, np.zeros(len(labels), np.float32)
    sample, folds = _draw_sample_and_folds(index, is_labelled, groups)
    weights = weigh_rows(index, labels, groups, sample, config)
    fit = _cross_fit(index, posterior, weights.metric, sample, folds, config.outlier_shrinkage)

    # Many outliers would inflate the quartile, so rows beyond the fitted ones are left out.
    limit = fit.distances[weights.is_fitted].max(initial=np.median(fit.distances[is_labelled]))
    is_in_range = is_labelled & (fit.distances <= limit)
    median, high = np.quantile(fit.distances[is_in_range], [0.5, 0.75])
    spread = max((high - median) / NORMAL_QUARTILE, MIN_RELATIVE_SPREAD * median, 1e-6)

    def compute_class_excess(values: np.ndarray) -> np.ndarray:
        centred = values - np.median(values[is_in_range])
        return _compute_class_medians(centred, labels, weights.member, class_count).clip(0)

    # A class that lies far from the rest, as defects do, also varies by about half that much. An
    # excess of one spread is usual, and an allowance for it would hide the class's outliers.
    excess = compute_class_excess(fit.distances)
    spreads = np.maximum(spread, excess / 2)
    model = OutlierModel(fit.metric, median + (excess - spread).clip(0), spreads)
    scores = model.standardise(fit.distances, fit.nearest, labels)

    is_inlier = is_labelled & (scores <= config.outlier_threshold)
    scale = config.doubt_weight / (fit.confidences[is_inlier].std() + 1e-6)
    centre = fit.confidences[is_inlier].mean()
    novelty = model.standardise(fit.distances, fit.nearest, predicted)
    novelty += (centre - fit.confidences) * scale
    offsets = compute_class_excess(novelty)
    # The Weibull position k / (n + 1) is the probability that a new row is below the k-th value.
    threshold = np.quantile(
        (novelty - offsets[predicted])[is_inlier], 1 - config.false_alarm_rate, method="weibull"
    )
    coefficients, intercept = fit.classifier
    doubt = Doubt(coefficients * scale, (intercept - centre) * scale, offsets.astype("f"))
    return replace(model, doubt=doubt, novelty_threshold=float(threshold)), scores


def _draw_sample_and_folds(
    index: FeatureIndex, is_labelled: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `MAX_FITTED_ROWS` labelled rows, and each row's fold, which its group shares.
    Both follow a random projection of the features, so neither depends on the order of the rows."""
    features = index.scaled
    width = index.scaling.measured_width or features.shape[1]
    direction = np.random.default_rng(0).standard_normal(width, np.float32)
    blocks = list_blocks(len(features))
    keys = np.concatenate([np.einsum("nd,d->n", features[b][:, :width], direction) for b in blocks])
    order = np.lexsort([keys, ~is_labelled])
    _, first_indices, inverse = np.unique(groups[order], return_index=True, return_inverse=True)
    folds = np.empty(len(groups), np.int64)
    folds[order] = first_indices.argsort().argsort()[inverse] % FOLD_COUNT
    return select_evenly(order[: is_labelled.sum()], MAX_FITTED_ROWS), folds


def _cross_fit(
    index: FeatureIndex,
    posterior: np.ndarray,
    weights: np.ndarray,
    sample: np.ndarray,
    folds: np.ndarray,
    shrinkage: float,
) -> _CrossFit:
    features, classes, class_count = index.scaled, posterior.argmax(1), posterior.shape[1]
    width = index.scaling.measured_width or features.shape[1]
    cells, cell_count = folds * class_count + classes, FOLD_COUNT * class_count
    sums = sum_by_label(features, cells, cell_count, weights).reshape(FOLD_COUNT, class_count, -1)
    sizes = np.bincount(cells, weights, cell_count).reshape(FOLD_COUNT, class_count)

    def compute_means(fold_weights: np.ndarray) -> np.ndarray:
        totals = (fold_weights @ sizes)[:, None]
        means = np.tensordot(fold_weights, sums, 1) / np.where(totals > 0, totals, 1)
        return np.where(totals > 0, means, EMPTY_CLASS_MEAN).astype(np.float32)

    residuals = (features[sample] - compute_means(np.ones(FOLD_COUNT))[classes[sample]])[:, :width]
    residuals *= np.sqrt(weights[sample, None])
    scatters = np.stack([(r := residuals[folds[sample] == f]).T @ r for f in range(FOLD_COUNT)])
    scatter_sizes = np.bincount(folds[sample], weights[sample], FOLD_COUNT)
    distances, confidences = np.empty((2, len(features)), np.float32)
    nearest = np.empty(len(features), np.int64)

    def fit_without_fold(fold: int) -> tuple[Mahalanobis, Classifier]:
        # The fold's weight is not zero, so that a class that lies in one fold keeps its mean.
        fold_weights = np.where(np.arange(FOLD_COUNT) == fold, EXCLUDED_WEIGHT**2, 1)
        shares = (fold_weights / (fold_weights @ scatter_sizes)).astype(np.float32)
        covariance = np.tensordot(shares, scatters, 1) + shrinkage * np.eye(width, dtype="f")
        whitening = np.pad(invert_factor(covariance), [(0, features.shape[1] - width), (0, 0)])
        metric = Mahalanobis(whitening, compute_means(fold_weights) @ whitening)
        coefficients, intercept = _derive_classifier(metric, fold_weights @ sizes)
        rows = np.flatnonzero(folds == fold)
        distances[rows], nearest[rows] = metric.measure(features, rows)
        for block in list_blocks(len(rows)):
            confidences[rows[block]] = (features[rows[block]] @ coefficients + intercept).max(1)
        return metric, (coefficients, intercept)

    # No row is in the last fold.
    metric, classifier = map_parallel(fit_without_fold, range(FOLD_COUNT + 1))[-1]
    return _CrossFit(metric, classifier, distances, nearest, confidences)


def _derive_classifier(metric: Mahalanobis, class_sizes: np.ndarray) -> Classifier:
    """Return the ridge regression on one-hot classes. In the whitened space the total covariance is
    I + MᵀΠM for the centred means M and the priors Π, so its weights are ((I + ΠMMᵀ)⁻¹ ΠM)ᵀ."""
    priors = class_sizes / class_sizes.sum()
    centre = priors @ metric.means
    means = metric.means - centre
    weighted = priors[:, None] * means
    weights = np.linalg.solve(np.eye(len(priors)) + weighted @ means.T, weighted).T
    return metric.whitening @ weights.astype("f"), (priors - centre @ weights).astype("f")


def _compute_class_medians(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the weighted median of each label's `values`, or zero for a label with no rows."""
    order, medians = np.argsort(labels), np.zeros(class_count)
    starts = np.searchsorted(labels[order], range(class_count))
    for label, rows in enumerate(np.split(order, starts)[1:]):
        if len(rows):
            medians[label] = np.quantile(
                values[rows], 0.5, weights=weights[rows], method="inverted_cdf"
            )
    return medians
