"""Selects and orders the rows of each review queue."""

import functools
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from coteach.review.labels import DROPPED, CurrentLabels
from coteach.review.ranking import Ranking
from coteach.storage.findings import Findings

SPLITS = ("train", "val", "test")
MAX_ITEMS, MAX_MATCHES = 100, 480
RANKED_QUEUES = ("suspects", "all")
SET_QUEUES = ("conflicts", "leaks")
FOUND_QUEUES = ("similar", "search", "selection")
BROWSING_QUEUES = ("typical", "atypical", *FOUND_QUEUES)


class Query(Struct, frozen=True):
    queue: str = "suspects"
    label: str | None = None
    suggested: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_ITEMS)] = 1
    skipped: list[Annotated[int, Meta(ge=0)]] = []  # rows
    rows: list[Annotated[int, Meta(ge=0)]] = []  # of the queues "skipped" and `FOUND_QUEUES`


class Selection(NamedTuple):
    rows: list[int]  # the next rows; in a queue of sets, one row per set
    total: int
    left: int  # pending, including skipped rows
    skipped: int


class Queues:
    def __init__(
        self, findings: Findings, labels: CurrentLabels, ranking: Ranking, changed_rows: list[int]
    ) -> None:
        """`changed_rows` have replaced an image that had a decision."""
        self.findings, self.labels, self.ranking = findings, labels, ranking
        self._groups = findings.group_by_finding() | {"changed": np.array(changed_rows, int)}
        self._is_reviewable = ~findings["reviewed"] & (findings["label"] >= 0)

    def list_queues(self) -> list[str]:
        """Return the queues that the audit has filled."""
        return ["suspects", *(name for name, rows in self._groups.items() if len(rows))]

    def find_suspects(self) -> np.ndarray:
        """The audit's, and the labels that decisions on similar images have made likely wrong."""
        reranker = self.ranking.reranker
        is_raised = (reranker.log_odds > 0) & (reranker.prior <= 0)
        return np.asarray((self.ranking.is_suspect | is_raised) & self._is_reviewable)

    def build_filter_mask(self, query: Query) -> np.ndarray:
        labels, mask = self.labels, np.ones(len(self.findings), bool)
        if query.label is not None:
            mask &= labels.given == labels.find_class(query.label)
        if query.suggested is not None:
            mask &= self.ranking.suggested == labels.find_class(query.suggested)
        return mask

    def select_rows(self, query: Query) -> Selection:
        listed = np.array(query.rows, int)
        if query.queue == "skipped":
            return select_pending(listed, ~self.labels.is_decided[listed], query)
        if query.queue in BROWSING_QUEUES:
            rows = listed if query.queue in FOUND_QUEUES else self._list_class_rows(query)
            return select_pending(rows, np.ones(len(rows), bool), query)
        mask, is_decided = self.build_filter_mask(query), self.labels.is_decided
        if query.queue in RANKED_QUEUES:
            return self._select_ranked(query, mask & self._is_reviewable)
        rows = self._groups[query.queue]
        if query.queue in SET_QUEUES:
            return self._select_sets(query, rows, mask)
        rows = rows[mask[rows] & ~self.findings["reviewed"][rows]]
        return select_pending(rows, ~is_decided[rows], query)

    def find_duplicates(self, row: int) -> list[int]:
        """Return the rows of the duplicate set of `row`, including `row`."""
        set_id, (rows, set_ids) = self.findings["duplicates"][row], self._rows_by_set
        start, end = np.searchsorted(set_ids, [set_id, set_id + 1])
        return rows[start:end].tolist() or [row]

    @functools.cached_property
    def _rows_by_set(self) -> tuple[np.ndarray, np.ndarray]:
        set_ids = self.findings["duplicates"]
        rows = self.findings.select_rows(set_ids >= 0, set_ids)
        return rows, set_ids[rows]

    def _list_class_rows(self, query: Query) -> np.ndarray:
        labels = self.labels
        label = labels.find_class(query.label) if query.label else labels.list_classes()[0]
        rows = self.ranking.sort_by_typicality(label, labels.find_members(label))
        return rows if query.queue == "typical" else rows[::-1]

    def _select_ranked(self, query: Query, mask: np.ndarray) -> Selection:
        log_odds, is_decided = self.ranking.reranker.log_odds, self.labels.is_decided
        if query.queue == "suspects":
            mask &= self.find_suspects()
        total, pending = int(mask.sum()), mask & ~is_decided
        left = int(pending.sum())
        pending[query.skipped] = False
        rows = np.flatnonzero(pending)
        skipped_count, scores = left - len(rows), -log_odds[rows]
        if len(rows) > query.limit:
            is_near_top = scores <= np.partition(scores, query.limit)[query.limit]
            rows, scores = rows[is_near_top], scores[is_near_top]
        rows = rows[np.argsort(scores, kind="stable")[: query.limit]]
        return Selection(rows.tolist(), total, left, skipped_count)

    def _select_sets(self, query: Query, rows: np.ndarray, mask: np.ndarray) -> Selection:
        """A conflict is pending while its labels differ and one is undecided. A leak is pending
        while it has copies in two splits. A leak through a group or a reference run is a set of one
        row, which is pending until it is dropped."""
        findings, labels = self.findings, self.labels.compute_labels()[rows]
        set_ids = np.where(
            findings["duplicates"][rows] >= 0, findings["duplicates"][rows], -1 - rows
        )
        _, first, sets = np.unique(set_ids, return_index=True, return_inverse=True)

        def find_any(flags: np.ndarray) -> np.ndarray:
            return np.asarray(np.bincount(sets, flags, len(first)) > 0)

        is_undecided = ~self.labels.is_decided[rows] & ~findings["reviewed"][rows]
        if query.queue == "leaks":
            splits = findings["split"][rows]
            kept = sum(find_any((labels != DROPPED) & (splits == name)) for name in SPLITS)
            is_pending = np.greater(kept, sum(find_any(splits == name) for name in SPLITS) > 1)
        else:
            largest = np.full(len(first), -1)
            np.maximum.at(largest, sets, labels)
            is_pending = find_any(is_undecided) & find_any(
                (labels >= 0) & (labels != largest[sets])
            )
        order = np.argsort(rows[first])
        order = order[find_any(mask[rows])[order]]
        return select_pending(rows[first][order], is_pending[order], query)


def select_pending(rows: np.ndarray, is_pending: np.ndarray, query: Query) -> Selection:
    pending = rows[is_pending]
    available = pending[~np.isin(pending, query.skipped)]
    skipped_count = len(pending) - len(available)
    return Selection(available[: query.limit].tolist(), len(rows), len(pending), skipped_count)
