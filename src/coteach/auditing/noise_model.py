"""The likelihood of each sample's given label, under each possible true class.

People mislabel hard images, and as classes that they resemble. So with p(· | x) from the blend, and
an `instance_dependence` and a `margin_slope` that are zero for instance-independent noise,

    log odds(wrong | y, x) = offset[y] − margin_slope · margin(x, y),
    P(given j | wrong, y, x) ∝ W[y, j] · p(j | x)^instance_dependence.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from coteach.auditing.arrays import EPSILON, MIN_PROBABILITY, normalise_rows
from coteach.auditing.transition import fit_transition

MOMENT_MATCHING_STEPS = 3
MAX_MARGIN = 48  # Beyond it, a likelihood could underflow.


class LabelLikelihood(NamedTuple):
    """A noise model, evaluated at some rows' predictions and labels."""

    offsets: np.ndarray  # (classes,)
    margins: np.ndarray  # (N, classes), centred per class; a single zero if instance-independent
    flip_probabilities: np.ndarray  # (N, classes): P(given | wrong, y, x), and 1 where y is given
    given: np.ndarray

    def compute_likelihood(
        self, shift: float, margin_slope: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return P(given | y, x) with `shift` added to the log odds, and d log P / d shift."""
        odds = np.exp(self.offsets + np.float32(shift) - np.float32(margin_slope) * self.margins)
        p_correct = 1 / (1 + odds)
        likelihood, derivatives = (np.empty_like(self.flip_probabilities) for _ in range(2))
        likelihood[:], derivatives[:] = odds * p_correct, p_correct
        rows = np.flatnonzero(self.given >= 0)
        likelihood[rows, self.given[rows]] = derivatives[rows, self.given[rows]]
        derivatives[rows, self.given[rows]] -= 1
        likelihood[self.given < 0], derivatives[self.given < 0] = 1, 0
        likelihood *= self.flip_probabilities
        return likelihood, derivatives


@dataclass(frozen=True)
class NoiseModel:
    offsets: np.ndarray  # (classes,)
    flip_weights: np.ndarray  # W
    margin_centres: np.ndarray  # (classes,)
    instance_dependence: float = 0.0
    margin_slope: float = 0.0

    @classmethod
    def build_uniform(cls, class_count: int, noise_rate: float) -> Self:
        flips = (1 - np.eye(class_count, dtype=np.float32)) / np.float32(class_count - 1)
        zeros = np.zeros(class_count, np.float32)
        return cls(zeros + np.float32(special.logit(noise_rate)), flips, zeros)

    def evaluate(self, pred_probs: np.ndarray, given: np.ndarray) -> LabelLikelihood:
        flips, margins = self.flip_weights.T[given], np.zeros((1, 1), np.float32)
        if self.instance_dependence:
            tempered = _temper(pred_probs, self.instance_dependence)
            totals = tempered @ self.flip_weights.T + EPSILON
            margins = np.log(tempered / totals) / np.float32(self.instance_dependence)
            margins = (margins - self.margin_centres).clip(-MAX_MARGIN, MAX_MARGIN)
            flips *= tempered[np.arange(len(given)), given, None] / totals
        flips[np.arange(len(given)), given] = 1
        flips[given < 0] = 1
        flips = np.maximum(flips, np.float32(1e-9), order="F")  # as `softmax` lays out its rows
        return LabelLikelihood(self.offsets, margins, flips, given)

    def compute_posterior(self, pred_probs: np.ndarray, given: np.ndarray) -> np.ndarray:
        posterior = self.evaluate(pred_probs, given).compute_likelihood(0, self.margin_slope)[0]
        posterior *= pred_probs
        return np.asarray(np.maximum(normalise_rows(posterior), MIN_PROBABILITY, out=posterior))


def fit_noise_model(
    previous: NoiseModel,
    posterior: np.ndarray,
    pred_probs: np.ndarray,
    given: np.ndarray,
) -> NoiseModel:
    """Fit the offsets and W so that their class averages equal the transition matrix."""
    rates, weights = fit_transition(posterior, given, np.log(pred_probs))
    if not (dependence := previous.instance_dependence):
        return replace(previous, offsets=special.logit(rates).astype("f"), flip_weights=weights)
    tempered, rows = _temper(pred_probs, dependence), np.flatnonzero(given >= 0)
    mass = posterior * (given >= 0)[:, None]
    wrong_mass = mass.copy(order="K")
    wrong_mass[rows, given[rows]] = 0
    weights = _match_weights(weights, tempered, wrong_mass)
    margins = np.log(tempered / (tempered @ weights.T + EPSILON)) / np.float32(dependence)
    centres = np.einsum("nc,nc->c", mass, margins) / (mass.sum(0) + 1)
    log_odds = (centres - margins).clip(-MAX_MARGIN, MAX_MARGIN) * np.float32(previous.margin_slope)
    offsets = _match_offsets(rates, log_odds, mass).astype(np.float32)
    return replace(previous, offsets=offsets, flip_weights=weights, margin_centres=centres)


def _temper(pred_probs: np.ndarray, exponent: float) -> np.ndarray:
    return normalise_rows(pred_probs ** np.float32(exponent))


def _match_weights(flips: np.ndarray, tempered: np.ndarray, wrong_mass: np.ndarray) -> np.ndarray:
    """Find, by iterative scaling, the W whose expected flips equal `flips`."""
    weights = flips
    for _ in range(MOMENT_MATCHING_STEPS):
        exposure = (wrong_mass / (tempered @ weights.T + EPSILON)).T @ tempered
        weights = flips * (wrong_mass.sum(0)[:, None] + 1) / (exposure + 1)
    return weights


def _match_offsets(rates: np.ndarray, log_odds: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Find, by Newton's method, the offsets at which each class's mean error probability is its
    rate."""
    offsets, odds, class_sizes = special.logit(rates), np.exp(log_odds), mass.sum(0)
    for _ in range(MOMENT_MATCHING_STEPS):
        p_correct = 1 / (1 + odds * np.exp(offsets, dtype=np.float32))
        total = np.einsum("nc,nc->c", mass, p_correct)
        total_square = np.einsum("nc,nc,nc->c", mass, p_correct, p_correct)
        offsets += np.clip((total - (1 - rates) * class_sizes) / (total - total_square + 1), -1, 1)
    return np.asarray(offsets)
