"""The class-conditional transition matrix: P(given label | true class), averaged over images."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from coteach.auditing.arrays import sum_by_label
from coteach.auditing.config import AuditConfig

MAX_FITTED_CELLS = 10_000  # of the counts: enough to fit their prior's two parameters


class Transition(NamedTuple):
    noise_rates: np.ndarray  # (classes,): P(wrong | true class)
    flip_probabilities: np.ndarray  # [true, given]: P(given | wrong, true); zero on the diagonal


class DirichletPrior(NamedTuple):
    """A prior on each row of a matrix of counts. Its parameters are (similarity weight, log
    concentration), and its mean is softmax(base + similarity weight · similarity)."""

    base: np.ndarray
    similarity: np.ndarray

    def compute_pseudocounts(self, parameters: np.ndarray) -> np.ndarray:
        mean = special.softmax(self.base + parameters[0] * self.similarity, 1)
        return np.asarray(np.exp(parameters[1]) * np.maximum(mean, 1e-12))

    def compute_nll(self, parameters: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log marginal likelihood of `counts`, and its gradient."""
        prior, concentration = self.compute_pseudocounts(parameters), np.exp(parameters[1])
        posterior, totals = prior + counts, counts.sum(1) + concentration
        value = (special.gammaln(totals) - special.gammaln(concentration)).sum()
        value -= (special.gammaln(posterior) - special.gammaln(prior)).sum()
        by_cell = prior * (special.digamma(prior) - special.digamma(posterior))
        centred = self.similarity - (prior * self.similarity).sum(1, keepdims=True) / concentration
        by_row = concentration * (special.digamma(totals) - special.digamma(concentration))
        return value, np.array([(by_cell * centred).sum(), by_cell.sum() + by_row.sum()])

    def shrink_counts(self, counts: np.ndarray, bounds: list[tuple[float, float]]) -> np.ndarray:
        """Return each row's posterior mean, by empirical Bayes."""
        rows = slice(None, None, 1 + counts.size // (MAX_FITTED_CELLS + 1))
        objective = DirichletPrior(self.base[rows], self.similarity[rows]).compute_nll
        fit = optimize.minimize(
            objective, [0.2, 3], (counts[rows],), jac=True, bounds=bounds, options={"maxiter": 8}
        )
        counts = counts + self.compute_pseudocounts(fit.x)
        return np.asarray(counts / counts.sum(1, keepdims=True))


def fit_transition(
    posterior: np.ndarray, given: np.ndarray, logits: np.ndarray, config: AuditConfig
) -> Transition:
    """Estimate the transition matrix from expected counts. Each class's rate is shrunk towards the
    overall rate, and its flips towards the classes that its images resemble."""
    class_count = posterior.shape[1]
    counts = sum_by_label(posterior, given, class_count).T.astype(float, order="C")
    correct_counts, label_counts = counts.diagonal().copy(), counts.sum(0)
    np.fill_diagonal(counts, 0)
    wrong_counts = counts.sum(1)
    weight_bounds = (0, config.max_similarity_weight)

    rate = np.clip(wrong_counts.sum() / max(label_counts.sum(), 1), 1e-4, 0.99)
    base = np.tile(np.log([1 - rate, rate]), (class_count, 1))
    rates = DirichletPrior(base, np.zeros_like(base)).shrink_counts(
        np.stack([correct_counts, wrong_counts], 1), [weight_bounds, (1, 7)]
    )[:, 1]

    # A label that is rarely given cannot receive many flips.
    capacity = np.minimum(label_counts / 2, rate * label_counts.mean())
    base = np.tile(np.log(capacity + 1e-6), (class_count, 1))
    np.fill_diagonal(base, -1e3)
    similarity = posterior.T @ logits / (posterior.sum(0)[:, None] + 1e-3)
    flips = DirichletPrior(base, similarity).shrink_counts(counts, [weight_bounds, (0, 9)])
    np.fill_diagonal(flips, 0)
    return Transition(rates.clip(1e-7, 1 - 1e-7), flips.astype(np.float32))
