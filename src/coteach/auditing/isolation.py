"""Selection of the rows to which the outlier metric is fitted.

A cluster of foreign images must be excluded as a whole: one member is enough to add its direction
to the covariance, after which the others look typical.
"""

from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import compute_whitening, list_blocks, map_parallel, normalise_norms
from coteach.auditing.config import AuditConfig
from coteach.auditing.index import FeatureIndex

MAX_REFERENCE_ROWS = 2000
MAX_CLUSTER_SHARE = 0.15  # limits `outlier_cluster_size` on small data
WHITENING_SHRINKAGE = 10  # It flattens only the leading directions, which separate the classes.
SMOOTHING_COUNT = 4  # nearest rows, over which a similarity is averaged
MIN_SUPPORT_COUNT = 2  # of a row's neighbours that have its label
MIN_RELATIVE_SUPPORT = 0.4  # of a neighbourhood, relative to the median
CONNECTED_VOTE_COUNT = 3  # An isolated member of a class has one vote.
# Neither is zero, so that a class with only such rows is defined by them.
UNSUPPORTED_WEIGHT, EXCLUDED_WEIGHT = 1e-3, 1e-6


class RowWeights(NamedTuple):
    is_fitted: np.ndarray
    metric: np.ndarray  # in the class means and the covariance
    member: np.ndarray  # as a representative of the row's label


def weigh_rows(
    index: FeatureIndex,
    labels: np.ndarray,
    groups: np.ndarray,
    sample: np.ndarray,
    config: AuditConfig,
) -> RowWeights:
    """Exclude the rows that are isolated, unless they resemble most of their class, as the rows of
    a rare class do. Similarities are measured only within the labelled rows `sample`."""
    is_labelled, neighbour_columns = labels >= 0, index.neighbours.rows[:, 1:].T
    support_counts = sum(labels[column] == labels for column in neighbour_columns) * is_labelled
    shares = is_labelled / np.bincount(groups)[groups]  # A group of copies or frames counts once.
    support = np.where(support_counts >= MIN_SUPPORT_COUNT, 1, UNSUPPORTED_WEIGHT) * shares
    # Inconsistent labels isolate a cluster of any size.
    local_support = np.asarray(sum(support_counts[column] for column in neighbour_columns))
    min_support = MIN_RELATIVE_SUPPORT * np.median(local_support[sample])
    is_excluded: np.ndarray = local_support < min_support

    features = index.scaled[sample][:, : index.scaling.measured_width]
    vectors = normalise_norms(features @ compute_whitening(features, WHITENING_SHRINKAGE))
    similarities = _measure_outer_similarities(vectors, groups[sample], config)
    median = np.median(similarities)
    is_isolated = is_excluded[sample] | (similarities < config.outlier_similarity * median)
    votes = support[sample] * np.where(is_isolated, 1, CONNECTED_VOTE_COUNT)
    for label in np.unique(labels[sample][is_isolated]):
        is_member = labels[sample] == label
        candidates = np.flatnonzero(is_member & is_isolated)
        is_similar = vectors[candidates] @ vectors[is_member].T > median
        is_isolated[candidates] = is_similar @ votes[is_member] <= votes[is_member].sum() / 2
    is_excluded[sample] = is_isolated

    weights = np.where(is_excluded, EXCLUDED_WEIGHT, 1)
    return RowWeights(
        is_labelled & ~is_excluded, (weights * shares).astype(np.float32), weights * support
    )


def _measure_outer_similarities(
    vectors: np.ndarray, groups: np.ndarray, config: AuditConfig
) -> np.ndarray:
    """Return each unit vector's similarity to its k-th nearest neighbour in another group. In a
    cluster of fewer than k rows, that neighbour is outside the cluster."""
    references = select_evenly(np.arange(len(vectors)), MAX_REFERENCE_ROWS)
    rank = min(config.outlier_cluster_size, int(MAX_CLUSTER_SHARE * len(references)))
    reference_vectors = vectors[references]

    def measure_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
        scores = vectors[block] @ reference_vectors.T
        nearest = references[np.argpartition(scores, -SMOOTHING_COUNT)[:, -SMOOTHING_COUNT:]]
        scores[groups[block, None] == groups[references]] = 0
        scores.partition(-rank)
        return scores[:, -rank].copy(), nearest

    blocks = map_parallel(measure_block, list_blocks(len(vectors)))
    similarities, nearest = map(np.concatenate, zip(*blocks, strict=True))
    return np.asarray(similarities[nearest].mean(1))


def select_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced entries of `rows`."""
    count = min(len(rows), max_count)
    return rows[np.arange(count) * len(rows) // count]
