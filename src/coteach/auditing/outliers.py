"""Detection of outliers: rows that are farther from every class than its members are."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.discriminant import Mahalanobis
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.scaling import Scaling

MIN_UNFAMILIAR_SCORE = 1.75


@dataclass(frozen=True)
class Doubt:
    """A linear classifier's doubt: minus its largest output, in the unit of the outlier score."""

    weights: np.ndarray  # (width, classes)
    intercept: np.ndarray
    offsets: np.ndarray  # by predicted class, so that a rare class is not marked as a whole

    def compute_scores(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        confidences = (features @ self.weights + self.intercept).max(1)
        return np.asarray(-confidences - self.offsets[predicted])


@dataclass(frozen=True)
class OutlierModel:
    """Scores the Mahalanobis distance in robust standard deviations above the class's median."""

    metric: Mahalanobis
    medians: np.ndarray  # by class
    spreads: np.ndarray
    # Both are None in an older stored auditor, whose novelty is the outlier score.
    doubt: Doubt | None = None
    novelty_threshold: float | None = None

    def compute_scores(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.standardise(*self.metric.measure(features, np.arange(len(features))), labels)

    def compute_novelty(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the score that `predict` reports: the outlier score plus the doubt. An image of an
        unseen class is often near the known classes, but between them."""
        scores = self.compute_scores(features, predicted)
        return scores + self.doubt.compute_scores(features, predicted) if self.doubt else scores

    def standardise(
        self, distances: np.ndarray, nearest: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Return the lower of the scores under the nearest class and under the label, so that a
        wrong label makes no outlier. For unlabelled rows, pass the predicted class."""
        classes = np.stack([nearest, np.where(labels >= 0, labels, nearest)])
        return np.asarray(((distances - self.medians[classes]) / self.spreads[classes]).min(0), "f")


@dataclass(frozen=True)
class NoveltyModel:
    """The outlier model of a fine-tuned trunk's features. Field names are the stored keys."""

    scaling: Scaling
    outliers: OutlierModel

    def compute_scores(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return self.outliers.compute_novelty(self.scaling.transform(features), predicted)


def find_unfamiliar_rows(scores: np.ndarray, neighbours: Neighbours) -> np.ndarray:
    """Return a mask of the rows whose neighbours have a high median score. It finds a block from
    another source, even if few of its rows are outliers."""
    is_unfamiliar = np.median(scores[neighbours.rows], 1) > MIN_UNFAMILIAR_SCORE
    return np.asarray(is_unfamiliar & (is_unfamiliar.sum() >= neighbours.rows.shape[1] / 2))


def compute_drift(scores: np.ndarray, fitted_scores: np.ndarray) -> float:
    """Return the probability that a new row scores above a fitted one: 0.5 without drift."""
    ordered = np.sort(fitted_scores)
    ranks = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    return float(ranks.mean() / (2 * len(ordered)))
