"""Nearest neighbours, in time that grows linearly with the rows.

This is NumPy alone: faiss brings a second OpenMP runtime, which crashes beside torch's on macOS.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import (
    iterate_parallel,
    list_blocks,
    map_parallel,
    normalise_norms,
    sum_by_label,
    take_sample,
)
from coteach.auditing.matrix import LazyMatrix, Matrix

NEIGHBOUR_COUNT = 16
MAX_EXACT_ROWS, MAX_EXACT_CENTROIDS = 6000, 2000
CELL_SIZE, PROBED_CELL_COUNT, MAX_CELL_SIZE = 200, 8, 4096
KMEANS_ROWS_PER_CELL, KMEANS_STEP_COUNT = 24, 4
COMPONENT_COUNT = 96  # for a matrix that is too large to store
BLOCK_DISTANCES, MAX_BLOCK_QUERIES = 2**19, 4096

type Block = tuple[np.ndarray, np.ndarray]  # query rows, and the reference rows to compare with


class Neighbours(NamedTuple):
    """Each row's nearest rows in order, itself included. Missing ones are at infinite distance."""

    rows: np.ndarray  # (N, k)
    distances: np.ndarray  # (N, k) squared, relative to the mean between two random samples


def find_neighbours(features: Matrix, max_exact_rows: int = MAX_EXACT_ROWS) -> Neighbours:
    """Search standardised `features` among themselves; approximately, above `max_exact_rows`."""
    if isinstance(features, LazyMatrix):
        features = _project_onto_components(features)
    rows, distances = _search(features, features, NEIGHBOUR_COUNT, max_exact_rows)
    np.copyto(rows, np.arange(len(rows), dtype=rows.dtype)[:, None], where=np.isinf(distances))
    return Neighbours(rows, distances)


def search_references(queries: np.ndarray, references: np.ndarray) -> Neighbours:
    """Return each query's nearest rows of `references`, by exact search."""
    return _search(queries, references, min(NEIGHBOUR_COUNT, len(references)), len(references))


def _project_onto_components(features: LazyMatrix) -> np.ndarray:
    """Project onto the leading principal components, scaled to a mean square of one."""
    sample = take_sample(features)
    variances, vectors = (
        part[..., -COMPONENT_COUNT:] for part in np.linalg.eigh(sample.T @ sample)
    )
    vectors = vectors * (len(sample) / variances.mean().clip(1e-9)) ** 0.5
    result = np.empty((len(features), vectors.shape[1]), np.float32)

    def fill_block(block: slice) -> None:
        result[block] = features[block] @ vectors

    map_parallel(fill_block, list_blocks(len(features)))
    return result


def _search(
    queries: np.ndarray, references: np.ndarray, count: int, max_exact_rows: int
) -> Neighbours:
    """Run an inverted-file search, batched by cell so that each comparison is one matrix
    product."""
    cells = [(np.arange(len(queries)), np.arange(len(references), dtype=np.int32))]
    if len(references) > max_exact_rows:
        cells = _partition_into_cells(queries, references)
    is_exact, width = len(cells) == 1, np.float32(references.shape[1])

    def iterate_blocks() -> Iterator[Block]:
        for query_rows, members in cells:
            step = min(1 + BLOCK_DISTANCES // max(len(members), 1), MAX_BLOCK_QUERIES)
            for start in range(0, len(query_rows) if len(members) else 0, step):
                yield query_rows[start : start + step], members

    def search_block(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        query_rows, members = block
        first, second = queries[query_rows], references[slice(None) if is_exact else members]
        scores = first @ second.T
        np.subtract(half_norms[members], scores, out=scores)
        scores += np.einsum("nd,nd->n", first, first)[:, None] / 2
        found = _select_smallest(scores, count)
        return query_rows, members[found], _take_columns(scores, found).clip(0) / width

    half_norms = np.einsum("nd,nd->n", references, references) / 2
    rows = np.zeros((len(queries), count), np.int32)
    distances = np.full(rows.shape, np.inf, np.float32)
    for query_rows, found, scores in iterate_parallel(search_block, iterate_blocks()):
        scores = np.hstack([distances[query_rows], scores])
        order = np.argsort(scores, 1)[:, :count]
        rows[query_rows] = _take_columns(np.hstack([rows[query_rows], found]), order)
        distances[query_rows] = _take_columns(scores, order)
    return Neighbours(rows, distances)


def _take_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Compute `take_along_axis(values, columns, 1)`, in a third of its time."""
    return np.asarray(values.take(columns + values.shape[1] * np.arange(len(values))[:, None]))


def _select_smallest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` smallest scores, in any order. Positive floats sort
    as their bits do, so the lowest bits can hold the column: argpartition takes three times as
    long."""
    if count == 1:
        return np.asarray(scores.argmin(1, keepdims=True))
    column_count = scores.shape[1]
    mask = np.int32((1 << column_count.bit_length()) - 1)
    keys = scores.view(np.int32) & ~mask
    keys |= np.arange(column_count, dtype=np.int32)
    keys.partition(min(count, column_count) - 1)
    return np.asarray(keys[:, :count] & mask)


def _partition_into_cells(queries: np.ndarray, references: np.ndarray) -> list[Block]:
    """Return, for each k-means cell, the queries that probe it and its members. Above
    `MAX_EXACT_CENTROIDS`, the centroids are themselves searched by cell."""
    centroids = _fit_centroids(references, len(references) // CELL_SIZE)

    def group_by_cell(cells: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(cells.ravel(), kind="stable")
        order //= cells.shape[1]
        sizes = np.bincount(cells.ravel(), minlength=len(centroids))
        return np.split(order.astype(np.int32), sizes.cumsum()[:-1])

    probe_count = PROBED_CELL_COUNT if queries is references else PROBED_CELL_COUNT // 2
    probed = _search(queries, centroids, probe_count, MAX_EXACT_CENTROIDS).rows
    owners = probed[:, :1]
    if queries is not references:
        owners = _search(references, centroids, 1, MAX_EXACT_CENTROIDS).rows
    members = [rows[:MAX_CELL_SIZE] for rows in group_by_cell(owners)]
    return list(zip(group_by_cell(probed), members, strict=True))


def _fit_centroids(features: np.ndarray, count: int) -> np.ndarray:
    """Run k-means. Each centroid keeps its members' mean norm, because one near the origin would be
    nearest to most rows."""
    rows = np.random.default_rng(0).permutation(len(features))[: KMEANS_ROWS_PER_CELL * count]
    sample = features[rows]
    centroids, norms = sample[:count].copy(), np.sqrt(np.einsum("nd,nd->n", sample, sample))
    for _ in range(KMEANS_STEP_COUNT):
        cells = _search(sample, centroids, 1, MAX_EXACT_CENTROIDS).rows[:, 0]
        sizes = np.bincount(cells, minlength=count)
        mean_norms = np.bincount(cells, norms, count) / sizes.clip(1)
        directions = normalise_norms(sum_by_label(sample, cells, count))
        centroids[sizes > 0] = (directions * mean_norms.astype("f")[:, None])[sizes > 0]
    return centroids
