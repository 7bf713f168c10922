"""The rounds of a tag audit, and the fitted models that score new rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from coteach.auditing.arrays import normalise_norms, take_sample
from coteach.auditing.index import FeatureIndex
from coteach.auditing.matrix import Matrix
from coteach.auditing.tags.noise import TagNoise, fit_noise
from coteach.auditing.tags.sources import FoldRidge, Linear, fit_cooccurrence

ROUND_COUNT = 3  # Each regresses on the posterior of the one before.


class TagEstimate(NamedTuple):
    probabilities: np.ndarray  # of each tag being true, without the pair's own given value
    posterior: np.ndarray  # with it


@dataclass(frozen=True)
class Combiner:
    """Makes the sources from a ridge's predictions. Field names are stored keys."""

    midpoints: np.ndarray
    slopes: np.ndarray  # They make a prediction the logit of a linear discriminant.
    cooccurrence: np.ndarray  # Its scale is likewise that of a logit.
    shrinkage: np.ndarray  # of the predictions to the given tags' frequency

    def build_sources(
        self, predicted: np.ndarray, given: np.ndarray, names: list[np.ndarray]
    ) -> np.ndarray:
        others = compute_residuals(predicted * self.shrinkage, given) @ self.cooccurrence
        return np.stack([(predicted - self.midpoints) * self.slopes, others, *names])


@dataclass(frozen=True)
class TagModel:
    """Field names are stored keys."""

    ridge: Linear
    names: Linear | None
    combiner: Combiner
    noise: TagNoise

    def score_rows(self, scaled: Matrix, given: np.ndarray) -> TagEstimate:
        names = [self.names.apply(scaled)] if self.names else []
        sources = self.combiner.build_sources(self.ridge.apply(scaled), given, names)
        logits = self.noise.compute_logits(sources)
        return TagEstimate(expit(logits), self.noise.compute_posterior(logits, given))

    def build_linear_model(self) -> Linear:
        """Return the logits of an image of which no tag is given."""
        source_weights, ridge = self.noise.weights, self.ridge
        slopes = source_weights[0] * self.combiner.slopes
        weights = ridge.weights * slopes
        intercept = (ridge.intercept - self.combiner.midpoints) * slopes + self.noise.intercept
        if self.names:
            weights += self.names.weights * source_weights[2]
            intercept += self.names.intercept * source_weights[2]
        return Linear(weights.astype(np.float32), intercept.astype(np.float32))


def fit_tag_model(
    index: FeatureIndex,
    given: np.ndarray,
    is_trusted: np.ndarray,
    folds: np.ndarray,
    embeddings: np.ndarray | None,
) -> tuple[TagModel, TagEstimate]:
    """`given` is (rows, tags) of 1, 0, or −1 for unknown. The estimate is of held-out rows."""
    ridge, is_known = FoldRidge(index.scaled, folds), given >= 0
    name_model = None if embeddings is None else _build_name_model(index, embeddings)
    names = [name_model.apply(index.scaled)] if name_model else []
    frequencies = (given > 0).sum(0) / is_known.sum(0).clip(1)
    posterior = np.where(is_known, given, frequencies).astype(np.float32)
    for _ in range(ROUND_COUNT):
        predicted, linear = ridge.fit(posterior)
        combiner = _fit_combiner(predicted, posterior, given, frequencies)
        sources = combiner.build_sources(predicted, given, names)
        noise = fit_noise(sources, given, is_trusted)
        logits = noise.compute_logits(sources)
        posterior = np.where(is_trusted, given, noise.compute_posterior(logits, given)).astype("f")
    return TagModel(linear, name_model, combiner, noise), TagEstimate(expit(logits), posterior)


def compute_residuals(expected: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.asarray((given - expected.clip(0, 1)) * (given >= 0), np.float32)


def _fit_combiner(
    predicted: np.ndarray, targets: np.ndarray, given: np.ndarray, frequencies: np.ndarray
) -> Combiner:
    shrinkage = (frequencies / (targets.mean(0) + 1e-6)).astype(np.float32)
    cooccurrence = fit_cooccurrence(residuals := compute_residuals(predicted * shrinkage, given))
    joint_slopes = _fit_discriminant(predicted + residuals @ cooccurrence, targets)[1]
    return Combiner(*_fit_discriminant(predicted, targets), cooccurrence * joint_slopes, shrinkage)


def _fit_discriminant(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tag's midpoint and slope."""
    high, low = ((w * scores).sum(0) / (w.sum(0) + 1e-6) for w in (targets, 1 - targets))
    within = (targets * (scores - high) ** 2 + (1 - targets) * (scores - low) ** 2).mean(0)
    return (high + low) / 2, (high - low).clip(0) / (within + 1e-6)


def _build_name_model(index: FeatureIndex, embeddings: np.ndarray) -> Linear:
    """Each name's standardised similarity to an image, less that of the mean name."""
    has_name, embeddings = embeddings.any(1, keepdims=True), normalise_norms(embeddings)
    weights = (has_name * (embeddings - embeddings.sum(0) / max(has_name.sum(), 1))).T
    weights = (index.scaling.deviation[:, None] * weights).astype(np.float32)
    scores = take_sample(index.scaled) @ weights
    deviations = scores.std(0) + 1e-12
    return Linear(weights / deviations, -scores.mean(0) / deviations)
