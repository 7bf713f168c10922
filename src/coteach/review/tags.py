"""The review of several tags for each image, whose unit is the pair of an image and a tag."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coteach.data.tags import format_tags, parse_tags
from coteach.decisions.editor import DecisionEditor
from coteach.review.labels import DROPPED, CurrentLabels
from coteach.review.queues import Query, Queues, Selection, select_pending
from coteach.storage.findings import Findings
from coteach.storage.tags import TagFindings

MAX_SHOWN_TAGS = 20  # in the single view, beyond those that are given or suggested


class CurrentTags(CurrentLabels):
    """A row is decided once a decision has left it no open suspect pair.

    Attributes:
        values: By name, such as "dog" or "no dog", a tag's column and whether it is present.
        current: As `TagFindings.given`, after all decisions.
        is_settled: Whether each pair has a decision.
    """

    def __init__(
        self, findings: Findings, store: DecisionEditor, pairs: TagFindings, tags: Sequence[str]
    ) -> None:
        super().__init__(findings, store)
        self.pairs, self.tags = pairs, tags
        self.columns = {tag: column for column, tag in enumerate(tags)}
        self.values = {
            self.format_value(c, v): (c, v) for v in (True, False) for c in range(len(tags))
        }
        self.current, self.is_settled = pairs.given, np.zeros(pairs.given.shape, bool)

    def format_value(self, column: int, is_present: bool) -> str:
        tag = self.tags[column]
        return tag if is_present else f"no {tag}" + " (absent)" * (f"no {tag}" in self.columns)

    def refresh(self) -> bool:
        if not super().refresh():
            return False
        current, is_settled = self.pairs.given.copy(), np.zeros(self.current.shape, bool)
        for row, label in self.decided.items():
            is_settled[row] = True
            if label != DROPPED:
                current[row] = np.isin(self.tags, parse_tags(self.names[label]))
        images = self.store.file.images
        for digest, verdicts in self.store.resolution.group_tag_verdicts().items():
            known = {self.columns[t]: value for t, value in verdicts.items() if t in self.columns}
            for name in (images.names[index] for index in images.find_rows(digest)):
                if (found := self.row_by_name.get(name)) is None or self.decided.get(
                    found
                ) == DROPPED:
                    continue
                current[found, list(known)], is_settled[found, list(known)] = (
                    list(known.values()),
                    True,
                )
                if not (self.pairs.suspect[found] & ~is_settled[found]).any():
                    self.decided[found], self.is_decided[found] = (
                        self.find_set(current[found] > 0),
                        True,
                    )
        self.current, self.is_settled = current, is_settled
        return True

    def find_set(self, is_present: np.ndarray) -> int:
        return self.add_class(
            format_tags(self.tags[c] for c in np.flatnonzero(is_present).tolist())
        )

    def get_label(self, row: int) -> int:
        is_partly_decided = row not in self.decided and self.is_settled[row].any()
        return self.find_set(self.current[row] > 0) if is_partly_decided else super().get_label(row)

    def list_class_names(self) -> list[str]:
        return list(self.values)

    def count_pairs(self) -> list[tuple[str, str, int]]:
        """Return (value, suggested value, open images) for each kind of suspect, by count."""
        counts = []
        for name, (column, is_present) in self.values.items():
            is_suspect = self.pairs.suspect[:, column] & (self.pairs.given[:, column] == is_present)
            if is_suspect.any():
                open_count = int((is_suspect & ~self.is_settled[:, column]).sum())
                counts.append((name, self.format_value(column, not is_present), open_count))
        return sorted(counts, key=lambda pair: -pair[2])

    def describe_pair(self, row: int, value: str) -> dict[str, Any]:
        """The fields by which an item stands for one tag of its image."""
        (column, is_present), image = self.values[value], self.findings.get_cell("image", row)
        return {
            "tag": self.tags[column],
            "label": value,
            "suggested": self.format_value(column, not is_present),
            "is_expected_wrong": bool(abs(is_present - self.pairs.posterior[row, column]) > 0.5),
            "outlier": False,
            "version": self.store.get_version(image, tag=self.tags[column]),
        }

    def propose_tags(self, row: int) -> np.ndarray:
        if self.findings["label"][row] < 0:
            suggested = self.pairs.posterior[row] > 0.5
        else:
            suggested = (self.pairs.given[row] > 0) ^ self.pairs.suspect[row]
        return np.where(self.is_settled[row], self.current[row] > 0, suggested)

    def describe_tags(
        self, row: int, proposed: np.ndarray, is_shown: np.ndarray
    ) -> list[dict[str, Any]]:
        """The tags that a decision settles: `is_shown`, and those that the image has or gains."""
        image, posterior = self.findings.get_cell("image", row), self.pairs.posterior[row]
        return [
            {
                "name": self.tags[column],
                "is_present": bool(self.current[row, column] > 0),
                "is_proposed": bool(proposed[column]),
                "probability": None if self.is_settled[row, column] else float(posterior[column]),
                "version": self.store.get_version(image, tag=self.tags[column]),
            }
            for column in np.flatnonzero(is_shown | proposed | (self.current[row] > 0)).tolist()
        ]

    def find_likeliest_tags(self, row: int) -> np.ndarray:
        return np.asarray(np.argsort(np.argsort(-self.pairs.posterior[row])) < MAX_SHOWN_TAGS)


class TagQueues(Queues):
    """A label filter names one value of one tag."""

    labels: CurrentTags

    def build_filter_mask(self, query: Query) -> np.ndarray:
        if query.label is None:
            return np.ones(len(self.findings), bool)
        column, is_present = self.labels.values[query.label]
        return np.asarray(self.labels.pairs.given[:, column] == is_present)

    def select_rows(self, query: Query) -> Selection:
        if query.queue != "suspects" or query.label is None:
            return super().select_rows(query)
        labels, (column, is_present) = self.labels, self.labels.values[query.label]
        rows = np.flatnonzero(self.build_filter_mask(query) & labels.pairs.suspect[:, column])
        rows = rows[
            np.argsort(
                labels.pairs.posterior[rows, column] * (1 if is_present else -1), kind="stable"
            )
        ]
        return select_pending(rows, ~labels.is_settled[rows, column], query)
