"""Detection of outliers: rows that are farther from every class than its members are."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import map_parallel, sum_by_label
from coteach.auditing.config import AuditConfig
from coteach.auditing.discriminant import Mahalanobis
from coteach.auditing.index import FeatureIndex
from coteach.auditing.neighbours import Neighbours

MIN_ROW_COUNT, MAX_FITTED_ROWS = 20, 10_000


@dataclass(frozen=True)
class OutlierModel:
    """Scores the Mahalanobis distance in robust standard deviations above the class's median. The
    distance to the nearest neighbours would miss a cluster of placeholder images."""

    metric: Mahalanobis
    medians: np.ndarray  # by class
    spreads: np.ndarray

    def compute_scores(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.standardise(*self.metric.measure(features, np.arange(len(features))), labels)

    def standardise(
        self, distances: np.ndarray, nearest: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Return the lower of the scores under the nearest class and under the label, so that a
        wrong label makes no outlier. For unlabelled rows, pass the predicted class."""
        classes = np.stack([nearest, np.where(labels >= 0, labels, nearest)])
        return np.asarray(((distances - self.medians[classes]) / self.spreads[classes]).min(0), "f")


def fit_outlier_model(
    index: FeatureIndex,
    labels: np.ndarray,
    groups: np.ndarray,
    class_count: int,
    config: AuditConfig,
) -> tuple[OutlierModel | None, np.ndarray]:
    """Return the model and the training rows' scores, or None and zeros under `MIN_ROW_COUNT`
    labelled rows."""
    features, labelled = index.scaled, np.flatnonzero(labels >= 0)
    if len(labelled) < MIN_ROW_COUNT:
        return None, np.zeros(len(features), np.float32)
    random = np.random.default_rng(0)
    halves = (random.random(groups.max() + 1) < 0.5)[groups]
    # Outliers lie among inconsistent labels, so such rows get a low weight.
    neighbour_rows = index.neighbours.rows[:, 1:]
    count = np.float64(neighbour_rows.shape[1])
    consistency = sum(labels[column] == labels for column in neighbour_rows.T) / count
    local = sum(consistency[column] for column in neighbour_rows.T) / count
    weights = ((consistency + 1 / count) * local + 1e-6).astype(np.float32)
    totals = np.bincount(labels[labelled], weights[labelled], class_count)[:, None]
    means = (sum_by_label(features, labels, class_count, weights) / totals.clip(1e-9)).astype("f")
    # One row per group, so that many copies of a placeholder count once.
    sample = labelled[
        random.permutation(np.unique(groups[labelled], return_index=True)[1])[:MAX_FITTED_ROWS]
    ]
    core = sample[local[sample] >= np.quantile(local[sample], 1 - config.outlier_core_share)]
    distances, nearest = np.empty(len(features), np.float32), np.empty(len(features), np.int64)

    def measure_half(half: bool) -> Mahalanobis:
        """Measure one half of the rows under the other half's covariance."""
        fitted, rows = core[halves[core] != half], np.flatnonzero(halves == half)
        residuals, width = features[fitted] - means[labels[fitted]], index.scaling.measured_width
        metric = Mahalanobis.fit(residuals, means, config.outlier_shrinkage, width)
        distances[rows], nearest[rows] = metric.measure(features, rows)
        return metric

    metric = map_parallel(measure_half, [False, True])[0]
    median, spread = _compute_median_and_spread(distances[labelled], np.ones(len(labelled)))
    medians, spreads = np.full(class_count, median), np.full(class_count, spread)
    order = np.argsort(labels, kind="stable")
    for label, rows in enumerate(
        np.split(order, np.searchsorted(labels[order], range(class_count)))[1:]
    ):
        if len(rows):
            medians[label], spreads[label] = _compute_median_and_spread(
                distances[rows], weights[rows]
            )
    # A class that lies far from the rest, as defects do, also varies by about that much.
    spreads = np.maximum(spreads, (medians - median) / config.outlier_threshold)
    model = OutlierModel(metric, np.maximum(medians, median), np.maximum(spreads, spread))
    return model, model.standardise(distances, nearest, labels)


def _compute_median_and_spread(distances: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted median, and the standard deviation that the nearer quartile implies:
    outliers inflate the upper one, and a class's most typical images the lower."""
    low, median, high = np.quantile(
        distances, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf"
    )
    return median, max(min(median - low, high - median) / 0.675, 0.03 * median, 1e-6)


def find_unfamiliar_rows(
    scores: np.ndarray, neighbours: Neighbours, config: AuditConfig
) -> np.ndarray:
    """Return a mask of the rows whose neighbours have a high median score. It finds a block from
    another source, even if few of its rows are outliers."""
    is_unfamiliar = np.median(scores[neighbours.rows], 1) > config.outlier_threshold / 2
    return np.asarray(is_unfamiliar & (is_unfamiliar.sum() >= neighbours.rows.shape[1] / 2))


def compute_drift(scores: np.ndarray, fitted_scores: np.ndarray) -> float:
    """Return the probability that a new row scores above a fitted one: 0.5 without drift."""
    ordered = np.sort(fitted_scores)
    ranks = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    return float(ranks.mean() / (2 * len(ordered)))
