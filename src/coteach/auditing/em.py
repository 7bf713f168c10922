"""Expectation-maximisation of the blend's weights and one noise model."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from coteach.auditing.arrays import EPSILON, encode_one_hot, softmax
from coteach.auditing.blend import HeldOutLogits
from coteach.auditing.noise_model import LabelLikelihood, NoiseModel, fit_noise_model
from coteach.auditing.transition import compute_flip_logits

INITIAL_NOISE_RATE = 0.25
SLOPE_SCALE = 0.1  # Margins are of order 10, and L-BFGS needs its variables on one scale.


class ObservedLabels(NamedTuple):
    """Class indices for each row, where −1 marks a missing value."""

    given: np.ndarray  # the label before any review
    reviewed: np.ndarray  # the true class

    @property
    def current(self) -> np.ndarray:
        return np.where(self.reviewed >= 0, self.reviewed, self.given)

    def impose_reviews(self, posterior: np.ndarray) -> np.ndarray:
        if not (is_reviewed := self.reviewed >= 0).any():
            return posterior
        result = posterior.copy(order="K")
        result[is_reviewed] = encode_one_hot(self.reviewed[is_reviewed], posterior.shape[1])
        return result

    def estimate_noise_rate(self, posterior: np.ndarray) -> float:
        rows = np.flatnonzero(self.given >= 0)
        return float((1 - posterior[rows, self.given[rows]]).sum(dtype=float) / max(len(rows), 1))


@dataclass(frozen=True)
class Hypothesis:
    weights: np.ndarray  # of the blend
    noise: NoiseModel


class EmState(NamedTuple):
    hypothesis: Hypothesis
    pred_probs: np.ndarray  # (N, classes): held out, from the image alone
    posterior: np.ndarray  # (N, classes): from the image and its given label
    log_likelihood: float = -np.inf  # the mean over the sampled rows


class WeightPrior(NamedTuple):
    """A penalty on the sum of the sources' weights, and on each one's share of it."""

    default_sum: float
    default_shares: np.ndarray
    sum_strength: float
    share_strength: float

    @classmethod
    def build(cls, logits: HeldOutLogits, noise_rate: float, is_dependent: bool) -> Self:
        """Build a prior whose strength grows with `noise_rate`, since noise makes the weights' sum
        harder to identify."""
        config, row_count = logits.config, logits.scene_count
        sum_strength = config.sharpness_strength
        if not is_dependent:
            sum_strength = (noise_rate**2 + 100 / row_count) * min(1, 0.02 + 5 * noise_rate)
        weights = logits.default_weights[:-1]
        share_strength = config.share_strength * noise_rate + 0.5 / row_count
        share_strength *= 1 + logits.class_scarcity  # Few rows of each class cannot rank sources.
        return cls(weights.sum(), weights / weights.sum(), sum_strength, share_strength)

    def compute_penalty(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalty per sample, and its gradient."""
        total = max(weights[:-1].sum(), 1e-3)
        log_ratio = np.log(total / self.default_sum)
        deviation = weights - np.r_[total * self.default_shares, 0]
        gradient = 2 * self.share_strength * deviation
        gradient[:-1] += (
            2 * self.sum_strength * log_ratio / total - gradient[:-1] @ self.default_shares
        )
        return (
            self.sum_strength * log_ratio**2 + self.share_strength * deviation @ deviation,
            gradient,
        )


def run_em_step(
    start: Hypothesis, posterior: np.ndarray, logits: HeldOutLogits, observed: ObservedLabels
) -> EmState:
    """Refit the noise model and then the weights, with the instance dependence of `start`."""
    pred_probs, posterior = logits.blend(start.weights), observed.impose_reviews(posterior)
    noise = fit_noise_model(start.noise, posterior, pred_probs, observed.given)
    noise_rate = observed.estimate_noise_rate(posterior)
    prior = WeightPrior.build(logits, noise_rate, bool(noise.instance_dependence))
    return _run_m_step(replace(start, noise=noise), pred_probs, logits, observed.given, prior, 10)


def fit_plain_model(logits: HeldOutLogits, given: np.ndarray) -> EmState:
    """Fit uniform noise by maximum likelihood, which attributes all other disagreement to class
    overlap."""
    weights, pred_probs = logits.default_weights, logits.blend(logits.default_weights)
    label_counts = np.bincount(given[given >= 0], minlength=pred_probs.shape[1])
    flips = special.softmax(compute_flip_logits(label_counts, INITIAL_NOISE_RATE), 1)
    noise = NoiseModel.build_uniform(len(flips), logits.config.default_noise_rate)
    start = Hypothesis(weights, replace(noise, flip_weights=flips))
    return _run_m_step(start, pred_probs, logits, given, WeightPrior(1, weights[:-1], 0, 0), 50)


def compute_penalised_nll(
    parameters: np.ndarray, logits: np.ndarray, model: LabelLikelihood, prior: WeightPrior
) -> tuple[float, np.ndarray]:
    """Return the mean negative log-likelihood of the labels plus the penalty, and its gradient.

    `parameters` is (*weights, shift, scaled margin slope), and `logits` is (weights, classes, N).
    """
    weights, (shift, slope) = parameters[:-2], parameters[-2:]
    flat, row_count = logits.reshape(len(logits), -1), logits.shape[2]
    pred_probs = softmax((weights.astype(np.float32) @ flat).reshape(-1, row_count).T)
    posterior, derivatives = model.compute_likelihood(shift, slope * SLOPE_SCALE)
    posterior *= pred_probs
    marginals = np.einsum("nc->n", posterior) + EPSILON
    posterior /= marginals[:, None]
    derivatives *= posterior
    by_weight = flat @ (posterior - pred_probs).ravel("F")
    by_slope = -SLOPE_SCALE * (derivatives * model.margins).sum()
    gradient = -np.r_[by_weight, derivatives.sum(), by_slope] / row_count
    penalty, penalty_gradient = prior.compute_penalty(weights)
    return penalty - np.log(marginals).mean(dtype=float), gradient + np.r_[penalty_gradient, 0, 0]


def _run_m_step(
    start: Hypothesis,
    pred_probs: np.ndarray,
    logits: HeldOutLogits,
    given: np.ndarray,
    prior: WeightPrior,
    max_iterations: int,
) -> EmState:
    """Optimise the weights, a shift of the noise's log odds and the margin slope jointly, because
    they are strongly correlated."""
    noise, sample = start.noise, logits.sample
    max_slope = logits.config.max_margin_slope / SLOPE_SCALE if noise.instance_dependence else 0
    is_scarce = logits.class_scarcity > 1  # Only then is the leak large.
    weight_bounds = [
        (0, weight if (is_scarce and source.leaks_labels) or not weight else 30)
        for source, weight in zip(logits.sources, logits.default_weights[:-1], strict=True)
    ]
    fit = optimize.minimize(
        compute_penalised_nll,
        np.r_[start.weights, 0, noise.margin_slope / SLOPE_SCALE],
        (logits.sampled, noise.evaluate(pred_probs[sample], given[sample]), prior),
        jac=True,
        bounds=[*weight_bounds, (-1, 3), (-4, 4), (0, max_slope)],
        options={"maxiter": max_iterations, "ftol": 1e-4 / max_iterations},
    )
    weights, (shift, slope) = fit.x[:-2], fit.x[-2:].tolist()
    noise = replace(noise, offsets=noise.offsets + shift, margin_slope=slope * SLOPE_SCALE)
    pred_probs = logits.blend(weights)
    posterior = noise.compute_posterior(pred_probs, given)
    log_likelihood = prior.compute_penalty(weights)[0] - fit.fun
    return EmState(Hypothesis(weights, noise), pred_probs, posterior, log_likelihood)
