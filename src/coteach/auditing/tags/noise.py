"""Each tag as two classes behind noise: a true tag is left out, or an absent one is given.

The probability of a true tag is logistic in the pair's sources. The weights and both rates are
fitted to the given tags, each as a value that all tags share plus a small one of the tag's own.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize
from scipy.special import expit, logit

MAX_FITTED_ROWS, MAX_RATE = 20_000, 0.7
WEIGHT_DEVIATION, RATE_DEVIATION = 0.25, 0.5  # of a tag's own values; the rates are in logits
# Between the shared rates. With weak features the spurious rate is otherwise taken for zero.
BALANCE_DEVIATION = 0.15
TRUSTED_NOISE_SHARE = (
    0.2  # of the rates, so that one slip in a review does not flatten a tag's model
)


@dataclass(frozen=True)
class TagNoise:
    """Field names are stored keys. Arrays end in an axis of tags."""

    weights: np.ndarray  # (sources, tags)
    intercept: np.ndarray
    missing_rate: np.ndarray  # P(not given | true)
    spurious_rate: np.ndarray  # P(given | not true)

    def compute_logits(self, sources: np.ndarray) -> np.ndarray:
        """`sources` is (sources, rows, tags). Return the log odds of each tag being true."""
        return np.asarray(np.einsum("snt,st->nt", sources, self.weights) + self.intercept)

    def compute_posterior(self, logits: np.ndarray, given: np.ndarray) -> np.ndarray:
        """`given` is 1, 0, or −1 for unknown."""
        missing, spurious = self.missing_rate, self.spurious_rate
        evidence = np.where(
            given > 0, np.log((1 - missing) / spurious), np.log(missing / (1 - spurious))
        )
        return np.asarray(expit(logits + evidence * (given >= 0)), np.float32)


def fit_noise(sources: np.ndarray, given: np.ndarray, is_trusted: np.ndarray) -> TagNoise:
    """The first two sources are on the scale of a logit."""
    step = 1 + len(given) // MAX_FITTED_ROWS
    sources, given, noise_shares = (
        sources[:, ::step].copy(),
        given[::step],
        np.where(is_trusted[::step], TRUSTED_NOISE_SHARE, 1).astype("f"),
    )
    is_known, is_given = (given >= 0).astype("f"), (given > 0).astype("f")
    counts = is_given.sum(0) + 0.5
    odds = (counts / (is_known.sum(0) + 1 - counts)).astype("f")
    # Rows: the sources' weights, the intercept, and both rates. Column 0 is what all tags share.
    deviations = np.array([*[WEIGHT_DEVIATION] * len(sources), 3, RATE_DEVIATION, RATE_DEVIATION])
    start = np.zeros((len(deviations), 1 + given.shape[1]))
    start[:2, 0], start[-2:, 0] = 1, logit(0.1)
    scales = np.sqrt(np.r_[counts.sum(), counts] + 10)  # They even out the curvature.

    def build_model(values: np.ndarray) -> TagNoise:
        *weights, intercept, missing, spurious = (values[:, :1] + values[:, 1:]).astype("f")
        # The spurious rate is relative to the tag's frequency, so that tags can share it.
        rates = MAX_RATE * expit(missing), np.minimum(odds, 0.4) * MAX_RATE * expit(spurious)
        return TagNoise(np.array(weights), intercept + np.log(odds), *rates)

    def compute_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        values = scaled.reshape(start.shape) / scales
        model = build_model(values)
        missing, spurious = model.missing_rate * noise_shares, model.spurious_rate * noise_shares
        true = expit(model.compute_logits(sources))
        p_given = spurious + (1 - missing - spurious) * true
        likelihoods = np.where(is_given, p_given, 1 - p_given) + 1e-6
        slopes = is_known * (1 - 2 * is_given) / likelihoods  # of the loss in `p_given`
        by_logit = slopes * (1 - missing - spurious) * true * (1 - true)
        shares = expit(values[-2:, :1] + values[-2:, 1:])
        by_rates = np.array(
            [-(slopes * true * missing).sum(0), (slopes * (1 - true) * spurious).sum(0)]
        )
        own = np.vstack(
            [np.einsum("snt,nt->st", sources, by_logit), by_logit.sum(0), by_rates * (1 - shares)]
        )
        gradient = np.c_[own.sum(1), own + values[:, 1:] / deviations[:, None] ** 2]
        imbalance = (values[-2, 0] - values[-1, 0]) / BALANCE_DEVIATION
        gradient[-2:, 0] += np.array([1, -1]) * imbalance / BALANCE_DEVIATION
        penalty = (((values[:, 1:] / deviations[:, None]) ** 2).sum() + imbalance**2) / 2
        loss = penalty - (is_known * np.log(likelihoods)).sum(dtype=float)
        return loss, (gradient / scales).ravel()

    bounds = np.broadcast_to(8 * scales, start.shape).ravel()
    result = optimize.minimize(
        compute_loss,
        (start * scales).ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-bounds, bounds),
        options={"maxiter": 60, "ftol": 1e-6},
    )
    return build_model(result.x.reshape(start.shape) / scales)
