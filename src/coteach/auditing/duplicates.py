"""Sets of copies and of frames of one scene, and their union with the user's groups.

A set is an id per row. `docs/method.md` gives the reasons for the rules.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from coteach.auditing.arrays import (
    BLOCK_ROWS,
    compute_whitening,
    list_blocks,
    map_parallel,
    sum_by_label,
    take_sample,
)
from coteach.auditing.config import DEFAULT_CONFIG, AuditConfig
from coteach.auditing.folds import FOLD_COUNT
from coteach.auditing.matrix import Matrix
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.scaling import MIN_EMBEDDING_WIDTH

IDENTICAL_DISTANCE = 1e-4
CUT_DISTANCES = np.geomspace(0.002, 1, 60)  # The resolution of single linkage: steps of 11%.
CUT_STEP = CUT_DISTANCES[1] / CUT_DISTANCES[0]
MUTUAL_NEIGHBOUR_COUNT, MAX_LOOSE_SET_SIZE = 3, 5
MIN_SCENE_EVIDENCE = 20  # rows
STRICT_AGREEMENT = 0.97
MAX_SCORED_CELLS = 2 * 10**8  # rows × labels; sets of tags can be nearly as many as the rows


@dataclass(frozen=True)
class CopyGraph:
    """Each row's neighbours at their whitened distances, where 1 is that of unrelated rows.
    Whitening shrinks what a class has in common, and leaves what is particular to an image."""

    features: Matrix
    rows: np.ndarray  # (N, k)
    distances: np.ndarray  # (N, k); infinite from a row to itself
    plain_distances: np.ndarray  # before whitening
    whitening: np.ndarray | None  # None for features too narrow to be an embedding
    config: AuditConfig

    @classmethod
    def build(
        cls,
        features: Matrix,
        neighbours: Neighbours,
        config: AuditConfig = DEFAULT_CONFIG,
        measured_width: int | None = None,
    ) -> Self:
        (rows, distances), whitening = neighbours, None
        if features.shape[1] >= MIN_EMBEDDING_WIDTH:
            whitening = compute_whitening(
                take_sample(features), config.covariance_shrinkage, measured_width
            )
            whitened = _measure_whitened(features, rows, whitening)
            distances = np.where(distances <= IDENTICAL_DISTANCE, 0, whitened)
        else:  # In few dimensions, distinct rows come that close by chance.
            is_equal = np.concatenate(
                [(features[rows[b]] == features[b][:, None]).all(2) for b in list_blocks(len(rows))]
            )
            distances = np.where(is_equal, 0, np.maximum(distances, 2 * IDENTICAL_DISTANCE))
        is_self = rows == np.arange(len(rows))[:, None]
        distances = np.where(is_self, np.inf, distances)
        return cls(features, rows, distances, neighbours.distances, whitening, config)

    @functools.cached_property
    def _isolated_clusters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (rows, cluster ids) of the clusters that a gap isolates, by ascending cut
        distance."""
        clusters, cuts = [], deque[tuple[float, np.ndarray]]()
        max_distance = self.config.max_copy_distance * self.config.copy_gap * CUT_STEP
        for distance, looser in self._cut_tree(self.distances <= max_distance):
            while cuts and cuts[0][0] * self.config.copy_gap <= distance:
                tighter = cuts.popleft()[1]
                sizes = np.bincount(tighter)[tighter]
                rows = np.flatnonzero((sizes > 1) & (sizes == np.bincount(looser)[looser]))
                clusters.append((rows.astype(np.int32), tighter[rows].astype(np.int32)))
            if distance <= self.config.max_copy_distance:
                cuts.append((distance, looser))
            elif not cuts:
                break
        return clusters

    @functools.cached_property
    def _burst_graph(self) -> Self:
        """The graph at the geometric mean of both distances. On few rows, whitening amplifies the
        differences between the frames of a burst, which then show no gap."""
        is_edge = np.isfinite(self.distances)
        means = np.sqrt(np.where(is_edge, self.distances.clip(0), 1) * self.plain_distances)
        return replace(self, distances=np.where(is_edge, means, np.inf))

    def find_copies(self, labels: np.ndarray, size_limits: np.ndarray | int = 1) -> np.ndarray:
        """Return sets of close rows that a gap separates from all others, whatever their labels.
        `size_limits` is as in `_accept_clusters`."""
        sets = self._link(self.distances <= IDENTICAL_DISTANCE)
        for rows, clusters in self._isolated_clusters:
            self._accept_clusters(sets, rows, clusters, labels, size_limits)
        return _renumber(sets)

    def _find_bursts(self, labels: np.ndarray) -> np.ndarray:
        """Return looser sets than `find_copies`. One may hold most of a label's rows, if enough
        unclustered rows represent that label."""
        graph = self._burst_graph
        is_typical = (labels[self.rows[:, : MUTUAL_NEIGHBOUR_COUNT + 1]] == labels[:, None]).all(1)
        for rows, _ in graph._isolated_clusters:
            is_typical[rows] = False
        return graph.find_copies(labels, np.bincount(labels + 1, is_typical).clip(1) ** 2)

    def find_scenes(self, labels: np.ndarray) -> np.ndarray:
        """Return the copies, joined with rows that were labelled together, such as video frames."""
        misclassified = self._find_misclassified_rows(labels)
        agreement, min_agreement = (
            self._measure_agreement(labels, misclassified),
            self.config.scene_agreement,
        )
        if agreement >= STRICT_AGREEMENT:
            scenes = self._link_scenes(labels, misclassified, min_agreement)
        elif agreement >= min_agreement:  # Less similar copies, or else styles within a class.
            scenes = self._keep_mutual_edges()._link_scenes(
                labels, misclassified, min_agreement, MAX_LOOSE_SET_SIZE
            )
        else:  # Some rows may have copies. A lower threshold would link other rows too.
            scenes = self._link_scenes(labels, misclassified, STRICT_AGREEMENT)
        if self.whitening is not None:
            scenes = merge_groups(scenes, self._find_bursts(labels))
        return merge_groups(scenes, self.find_copies(labels))

    def find_reported_sets(self, labels: np.ndarray) -> np.ndarray:
        """Return stricter sets than `find_scenes`: joining two clips barely affects the audit, but
        would be reported as a leak."""
        misclassified, copies = self._find_misclassified_rows(labels), self.find_copies(labels)
        if self._measure_agreement(labels, misclassified) < STRICT_AGREEMENT:
            return copies
        scenes = self._keep_mutual_edges()._link_scenes(
            labels, misclassified, self.config.scene_agreement
        )
        return merge_groups(scenes, copies)

    def _find_misclassified_rows(self, labels: np.ndarray) -> np.ndarray:
        """Return a sample of the rows whose label the nearest class mean contradicts. If labels
        were given image by image, their neighbours rarely share it."""
        labelled = np.flatnonzero(labels >= 0)
        rows, counts = take_sample(labelled), np.bincount(labels[labelled], minlength=1)
        means = sum_by_label(self.features, labels, len(counts)) / counts.clip(1)[:, None]
        rows = rows[:: 1 + len(rows) * len(counts) // MAX_SCORED_CELLS]
        offsets, blocks = (means**2).sum(1) / 2, list_blocks(len(rows)) or [slice(0)]
        predicted = np.concatenate(
            [(self.features[rows[b]] @ means.T - offsets).argmax(1) for b in blocks]
        )
        is_misclassified: np.ndarray = predicted != labels[rows]
        return rows[is_misclassified]

    def _measure_agreement(self, labels: np.ndarray, rows: np.ndarray) -> float:
        """Return the share of `rows` that have their nearest neighbour's label, if that has one."""
        nearest = labels[self.rows[rows, self.distances[rows].argmin(1)]]
        return float((nearest == labels[rows]).sum() / max((nearest >= 0).sum(), 1))

    def _keep_mutual_edges(self) -> Self:
        """Return the graph with only the edges to each row's nearest neighbour and between mutual
        neighbours."""
        order = np.argsort(self.distances, 1)[:, :MUTUAL_NEIGHBOUR_COUNT]
        rows, distances = (np.take_along_axis(a, order, 1) for a in (self.rows, self.distances))
        is_mutual = (rows[rows] == np.arange(len(rows))[:, None, None]).any(2)
        distances[:, 1:][~is_mutual[:, 1:]] = np.inf
        return replace(self, rows=rows, distances=distances)

    def _link_scenes(
        self,
        labels: np.ndarray,
        misclassified: np.ndarray,
        min_agreement: float,
        max_size: float = np.inf,
    ) -> np.ndarray:
        """Link rows of one label, up to the distance at which the agreement of `misclassified` rows
        with their neighbours falls under `min_agreement`."""
        agrees = (labels[self.rows] == labels[:, None]) & (labels >= 0)[:, None]
        is_compared = np.isfinite(self.distances[misclassified]) & (
            labels[self.rows[misclassified]] >= 0
        )
        distances, owners = self.distances[misclassified][is_compared], np.nonzero(is_compared)[0]
        order, scenes = np.argsort(distances, kind="stable"), np.arange(len(labels))
        surplus = np.cumsum(agrees[misclassified][is_compared][order] - min_agreement)
        linked = order[: np.r_[0, surplus].argmax()]
        # Rows of a label that most rows have agree with their neighbours by chance.
        shares = np.bincount(labels + 1)[labels[misclassified] + 1] / max((labels >= 0).sum(), 1)
        if np.minimum(1 / shares - 1, 1)[np.unique(owners[linked])].sum() < MIN_SCENE_EVIDENCE:
            return scenes
        radius = distances[linked[-1]]
        cuts = self._cut_tree(agrees & (self.distances <= radius))
        for _, looser in itertools.islice(cuts, int(np.searchsorted(CUT_DISTANCES, radius)) + 1):
            sizes = np.bincount(looser)[looser]
            rows = np.flatnonzero((sizes > 1) & (sizes <= max_size))
            self._accept_clusters(scenes, rows, looser[rows], labels)
        return scenes

    def _link(self, is_edge: np.ndarray) -> np.ndarray:
        return _label_components(len(self.rows), np.nonzero(is_edge)[0], self.rows[is_edge])

    def _cut_tree(self, is_edge: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each of `CUT_DISTANCES` with the single-linkage clusters at that distance."""
        row_count, weights = len(self.rows), self.distances[is_edge].clip(IDENTICAL_DISTANCE)
        edges = weights, (np.nonzero(is_edge)[0], self.rows[is_edge])
        tree = minimum_spanning_tree(sparse.csr_array(edges, (row_count, row_count))).tocoo()
        clusters, edge_count = np.arange(row_count), 0
        for distance in CUT_DISTANCES:
            if (is_short := tree.data <= distance).sum() > edge_count:
                clusters = _label_components(row_count, tree.row[is_short], tree.col[is_short])
                edge_count = is_short.sum()
            yield distance, clusters

    def _accept_clusters(
        self,
        sets: np.ndarray,
        rows: np.ndarray,
        clusters: np.ndarray,
        labels: np.ndarray,
        size_limits: np.ndarray | int = 1,
    ) -> None:
        """Make a set, in place, of each cluster that is not simply a large part of a class. Up to
        `size_limits` rows of a label, indexed by label + 1, are never a large part."""
        pairs = clusters * np.int64(labels.max() + 2) + labels[rows] + 1
        _, inverse, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        limits = np.maximum(self.config.max_set_share * np.bincount(labels + 1), size_limits)
        is_accepted = ~np.isin(clusters, clusters[counts[inverse] > limits[labels[rows] + 1]])
        sets[rows[is_accepted]] = sets.max() + 1 + clusters[is_accepted]


def merge_groups(groups: np.ndarray, duplicates: np.ndarray) -> np.ndarray:
    """Return sets that divide neither a group nor duplicates. If the transitive closure would leave
    too few rows outside its largest set to learn from, duplicates are reassigned to one group."""
    row_count = len(groups)
    by_group, by_duplicate = (_find_representatives(sets) for sets in (groups, duplicates))
    rows = np.tile(np.arange(row_count), 2)
    closure = _label_components(row_count, rows, np.r_[by_group, by_duplicate])
    reassigned = _renumber(by_group[by_duplicate])
    outside, max_outside = (row_count - np.bincount(sets).max() for sets in (closure, reassigned))
    return closure if outside >= (1 - 1 / FOLD_COUNT) * max_outside else reassigned


def _measure_whitened(features: Matrix, rows: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Return the cosine distance from each row to its `rows`, without copying `features`."""
    metric = whitening @ whitening.T

    def measure_block(block: slice) -> np.ndarray:
        others = np.column_stack([np.arange(block.start, block.stop), rows[block]])
        gathered = features[others]
        return np.asarray(gathered @ (gathered[:, 0] @ metric)[:, :, None])[:, :, 0]

    # Each row gathers its neighbours, so fewer rows fit in the CPU cache.
    blocks = list_blocks(len(features), size=2 * BLOCK_ROWS // max(rows.shape[1], 1))
    products = np.concatenate(map_parallel(measure_block, blocks))
    norms = np.sqrt(products[:, 0].clip(1e-12))
    return np.asarray(1 - products[:, 1:] / norms[:, None] / norms[rows])


def _label_components(row_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    edges = sparse.coo_array((np.ones(len(first), bool), (first, second)), (row_count, row_count))
    return np.asarray(connected_components(edges, directed=False)[1], np.int64)


def _renumber(sets: np.ndarray) -> np.ndarray:
    return np.asarray(np.unique(sets, return_inverse=True)[1])


def _find_representatives(sets: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row of its set."""
    _, first, inverse = np.unique(sets, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])
