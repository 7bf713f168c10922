"""The class-conditional transition matrix: P(given label | true class), averaged over images."""

from typing import NamedTuple

import numpy as np
from scipy import special

from coteach.auditing.arrays import sum_by_label

MAX_FITTED_CELLS = 4000  # of the counts: enough to weigh their priors
# The grid of priors. Each is weighted by its marginal likelihood, so the data chooses among them.
CONCENTRATIONS, SIMILARITY_WEIGHTS = np.geomspace(3, 3000, 6), np.linspace(0, 1, 5)


class Transition(NamedTuple):
    noise_rates: np.ndarray  # (classes,): P(wrong | true class)
    flip_probabilities: np.ndarray  # [true, given]: P(given | wrong, true); zero on the diagonal


def shrink_counts(counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return each row's posterior mean, averaged over Dirichlet priors with each of
    `CONCENTRATIONS` and each of `means`, which has the shape (priors, *counts.shape)."""
    rows = np.argsort(-counts.sum(1))[:: 1 + counts.size // (MAX_FITTED_CELLS + 1)]
    priors = np.multiply.outer(CONCENTRATIONS, means[:, rows].clip(1e-12))
    totals = counts.sum(1) + CONCENTRATIONS[:, None]  # (concentrations, rows)
    by_cell = special.gammaln(priors + counts[rows]) - special.gammaln(priors)
    by_row = special.gammaln(totals[:, rows]) - special.gammaln(CONCENTRATIONS)[:, None]
    weights = special.softmax(by_cell.sum((2, 3)) - by_row.sum(1, keepdims=True))
    shares = weights.T @ (CONCENTRATIONS[:, None] / totals)  # (priors, rows)
    from_counts = counts * (weights.sum(1) @ (1 / totals))[:, None]
    return np.asarray(from_counts + np.einsum("pr,prc->rc", shares, means))


def compute_flip_logits(label_counts: np.ndarray, noise_rate: float) -> np.ndarray:
    """Return the logits of P(given | wrong, true) under uniform noise. A label that is rarely given
    cannot receive many flips, and one of its rows is taken to be right."""
    capacities = np.minimum((label_counts - 1).clip(0) / 2, noise_rate * label_counts.mean())
    logits = np.tile(np.log(capacities + 1e-4, dtype=np.float32), (len(label_counts), 1))
    np.fill_diagonal(logits, -np.inf)
    return logits


def fit_transition(posterior: np.ndarray, given: np.ndarray, logits: np.ndarray) -> Transition:
    """Estimate the transition matrix from expected counts. Each class's rate is shrunk towards the
    overall rate, and its flips towards the classes that its images resemble."""
    class_count = posterior.shape[1]
    counts = sum_by_label(posterior, given, class_count).T.astype(float, order="C")
    correct_counts, label_counts = counts.diagonal().copy(), counts.sum(0)
    np.fill_diagonal(counts, 0)
    wrong_counts = counts.sum(1)

    rate = np.clip(wrong_counts.sum() / max(label_counts.sum(), 1), 1e-4, 0.99)
    means = np.tile([1 - rate, rate], (1, class_count, 1))
    rates = shrink_counts(np.stack([correct_counts, wrong_counts], 1), means)[:, 1]

    base = compute_flip_logits(label_counts, rate)
    similarity = posterior.T @ logits / (posterior.sum(0)[:, None] + 1e-3)
    means = special.softmax(base + SIMILARITY_WEIGHTS.astype("f")[:, None, None] * similarity, 2)
    return Transition(rates.clip(1e-7, 1 - 1e-7), shrink_counts(counts, means).astype(np.float32))
