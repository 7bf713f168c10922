"""A data set's images and given labels, indexed by name and by content."""

import functools
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec import structs

from coteach.cache import compute_digest, get_cache_root
from coteach.data.columns import LABEL_NAMES
from coteach.data.labels import ClassMatcher
from coteach.data.listing import Listing
from coteach.data.tables.base import normalise_header
from coteach.decisions.decision import Decision, make_portable
from coteach.decisions.task import PREFIX_BYTES, Task
from coteach.urls import is_url


@dataclass(frozen=True)
class ImageIndex:
    """The rows of a data set, before any decision. An image with several votes has several."""

    names: list[str]
    digests: list[bytes]
    labels: list[str]
    reviewed: list[bool]  # whether the data marks the label as reviewed, as `relabel` does
    column: str = ""
    other_columns: tuple[str, ...] = ()

    @classmethod
    def from_listing(cls, listing: Listing) -> Self:
        rows, column = listing.rows, listing.columns.get("label", "")
        others = tuple(name for name in listing.header if name != column)
        reviewed = list(map(bool, rows.reviewed))
        return cls(rows.names, rows.digests, rows.labels, reviewed, column, others)

    @functools.cached_property
    def matcher(self) -> ClassMatcher:
        return ClassMatcher(self.labels)

    @functools.cached_property
    def row_by_name(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names) if self.digests[row]}

    @functools.cached_property
    def label_by_prefix(self) -> dict[bytes, str]:
        return {
            digest[:PREFIX_BYTES]: label
            for digest, rows in self._rows_by_digest.items()
            if digest and (label := self.get_majority_label(rows))
        }

    @functools.cached_property
    def task(self) -> Task:
        return Task.from_labels(self.label_by_prefix)

    @functools.cached_property
    def _rows_by_digest(self) -> dict[bytes, list[int]]:
        rows = defaultdict(list)
        for row, digest in enumerate(self.digests):
            rows[digest].append(row)
        return rows

    @functools.cached_property
    def _row_by_stem(self) -> dict[str, int]:
        return {_get_stem(name): row for name, row in self.row_by_name.items()}

    def build_lookups(self) -> None:
        """They are otherwise built on first use."""
        _ = self.matcher, self.row_by_name, self.task

    def find_rows(self, digest: bytes) -> list[int]:
        return self._rows_by_digest.get(digest, []) if digest else []

    def find_classes(self, digest: bytes) -> set[str]:
        """The labels of an image and of its identical copies."""
        return {self.labels[row] for row in self.find_rows(digest)}

    def find_namesake(self, name: str) -> int | None:
        """The row with this name, or else with this name under another extension."""
        row = self.row_by_name.get(name)
        return self._row_by_stem.get(_get_stem(name)) if row is None else row

    def get_majority_label(self, rows: list[int]) -> str:
        if len(rows) == 1:
            return self.labels[rows[0]]
        counts = Counter(sorted(self.labels[row] for row in rows))
        return max(counts, key=lambda label: (bool(label), counts[label]))

    def identify(self, decision: Decision, row: int) -> Decision:
        """`decision`, as one made about this row."""
        copies = {self.names[other] for other in self.find_rows(self.digests[row])}
        return structs.replace(
            decision,
            image=self.names[row],
            digest=self.digests[row],
            answered=self.labels[row],
            was_reviewed=self.reviewed[row],
            column=self.column,
            task=self.task.id,
            copy_count=len(copies) if decision.action == "drop" else 1,
        )

    def find_copy(self, decision: Decision) -> int | None:
        """The row that a decision is about. Names distinguish identical copies."""
        rows = self.find_rows(decision.digest)
        if len(rows) < 2 and decision.copy_count == 1:
            return rows[0] if rows else None
        image = make_portable(decision.image)
        names = {row: make_portable(self.names[row]) for row in rows}
        copy_count = len({self.names[row] for row in rows})
        if image not in names.values() and copy_count < decision.copy_count:
            return None  # The dropped copy has been deleted.

        def rank_copy(row: int) -> tuple[bool, bool, bool, int]:
            suffix = os.path.commonprefix([names[row][::-1], image[::-1]])
            is_answered = self.labels[row] == decision.answered
            return self.names[row] == decision.image, names[row] == image, is_answered, len(suffix)

        return max(rows, key=rank_copy)

    def has_same_column(self, column: str) -> bool:
        """Whether the labels here can be those that `column` held. Two columns of one table are
        not, nor are two with specific names, such as `has_hat` and `has_glasses`."""
        if column == self.column:
            return True
        current, stored = normalise_header(self.column), normalise_header(column)
        if current == stored or not stored:
            return True
        is_beside = stored in map(normalise_header, self.other_columns)
        return not is_beside and bool({current, stored} & {"", *LABEL_NAMES})


def compute_row_digests(table: str, names: list[str], project: Path) -> list[bytes]:
    """Identifies rows without images by their names, and their table's path in `project`."""
    is_frame = Path(table).is_relative_to(get_cache_root() / "frames")  # named by its content
    path = Path(table).parent.name if is_frame else get_project_path(table, project)
    return [compute_digest(os.fsencode(f"{path}#{name}")) for name in names]


def get_project_path(path: str, project: Path) -> str:
    """`path` as every clone of `project` spells it."""
    if is_url(path) or Path(path).drive != project.drive:
        return path
    return Path(os.path.relpath(path, project)).as_posix()


def _get_stem(name: str) -> str:
    stem, dot, suffix = make_portable(name).rpartition(".")
    return stem if dot and suffix.isalnum() else make_portable(name)
