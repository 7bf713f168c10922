"""The models of the training features that the logit sources share.

All three are linear in their targets, so after one pass over the features a refit is cheap.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from coteach.auditing.arrays import sort_by_content, take_sample
from coteach.auditing.config import AuditConfig
from coteach.auditing.index import FeatureIndex
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.ridge import Basis, HeldOutRidge


@dataclass(frozen=True)
class References:
    """The part of the training features that is stored, to score new rows."""

    kernel_basis: Basis
    linear_basis: Basis
    voters: np.ndarray  # the scaled features of a sample of the labelled rows
    voter_rows: np.ndarray
    copy_whitening: np.ndarray | None


class FeatureModels:
    """Two ridge regressions and a neighbour graph, none of which predicts a row from the targets
    of its own group. `groups` is −1 for an unlabelled row."""

    def __init__(
        self, index: FeatureIndex, groups: np.ndarray, config: AuditConfig, seed: int
    ) -> None:
        features, is_labelled = index.scaled, groups >= 0
        self.features, self.labelled_count = features, int(is_labelled.sum())
        self.row_order = sort_by_content(features)
        landmarks = _select_landmarks(index, self.row_order, config, seed)
        self.kernel_ridge = HeldOutRidge(features, groups, landmarks, config.ridge_penalty)
        penalty = config.covariance_shrinkage * (self.labelled_count + features.shape[1])
        self.linear_ridge = HeldOutRidge(features, groups, None, penalty)
        rows = index.neighbours.rows
        is_voter = (groups[rows] != groups[:, None]) & is_labelled[rows]
        directed = weigh_neighbours(index.neighbours, is_voter, len(rows), config)
        graph = directed + directed.T.multiply(is_labelled)
        self.graph = graph.multiply(1 / (graph.sum(1)[:, None] + np.float32(1e-9))).tocsr()
        voter_rows = take_sample(np.flatnonzero(is_labelled))
        self.references = References(
            kernel_basis=self.kernel_ridge.basis,
            linear_basis=self.linear_ridge.basis,
            voters=features[voter_rows].astype(np.float16),
            voter_rows=voter_rows,
            copy_whitening=index.copies.whitening,
        )


def weigh_neighbours(
    neighbours: Neighbours, is_voter: np.ndarray, column_count: int, config: AuditConfig
) -> sparse.csr_array:
    """Return vote weights. Each row sums to one, or to zero if none of its neighbours may vote."""
    (row_count, k), distances = neighbours.rows.shape, np.where(is_voter, neighbours.distances, 1e9)
    excess = distances.min(1, keepdims=True) - distances
    weights = is_voter * np.exp(excess / config.vote_temperature)
    weights /= weights.sum(1, keepdims=True) + 1e-9
    entries = weights.ravel().astype("f"), neighbours.rows.ravel(), np.arange(row_count + 1) * k
    return sparse.csr_array(entries, (row_count, column_count))


def _select_landmarks(
    index: FeatureIndex, row_order: np.ndarray, config: AuditConfig, seed: int
) -> np.ndarray:
    """Return random rows, each rotated to its neighbours' mean, as a cheap substitute for
    k-means."""
    features, count = index.scaled, config.landmark_count
    if len(features) <= count:
        return features[row_order]
    rows = np.random.default_rng(seed).choice(row_order, count, replace=False)
    means = features[index.neighbours.rows[rows]].mean(1)
    norms = [np.linalg.norm(part, axis=1, keepdims=True) + 1e-6 for part in (features[rows], means)]
    return np.asarray(means * (norms[0] / norms[1]))
