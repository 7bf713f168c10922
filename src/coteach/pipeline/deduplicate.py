"""Which of a run's duplicates and leaks to leave out of the cleaned data."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from coteach.data.safe_csv import unescape_formula
from coteach.data.writers.changes import Change, Changes
from coteach.decisions.images import ImageIndex
from coteach.decisions.table import open_corrections
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.record import Record

_SPLIT_ORDER = {"test": 0, "val": 1, "train": 2}  # Keeping a test set whole keeps it comparable.


class _Member(NamedTuple):
    """The member that sorts first is kept."""

    split_rank: int
    is_unreviewed: bool
    p_wrong: float
    name: str


@dataclass(frozen=True)
class CopySets:
    sets: list[list[_Member]]  # each with the one to keep first
    unpaired_leaks: list[str]  # in a training group, or copies of a reference run's images

    @classmethod
    def read(
        cls,
        directory: Path,
        record: Record,
        audited: ImageIndex,
        current: ImageIndex,
        changes: Changes,
    ) -> Self:
        """An image that has been dropped, deleted or replaced since cannot stand for its set."""
        findings = Findings.read(directory, record.classes)
        p_wrong = dict(
            zip(
                findings.table["image"].to_pylist(),
                findings.table["p_wrong"].to_pylist(),
                strict=True,
            )
        )
        table = open_corrections(directory / schema.DUPLICATES)
        known = (
            table.read_cells("known_image")
            if "known_image" in table.header
            else [""] * len(table.records)
        )
        sets, unpaired = defaultdict(list), []
        columns = map(table.read_cells, ("set", "image", "split"))
        for set_id, cell, split, known_image in zip(*columns, known, strict=True):
            name, change = unescape_formula(cell), changes.get(unescape_formula(cell))
            rows = audited.row_by_name.get(name), current.row_by_name.get(name)
            if (
                rows[0] is None
                or rows[1] is None
                or audited.digests[rows[0]] != current.digests[rows[1]]
            ):
                continue
            if change and not change.label:
                continue
            if known_image or not set_id:
                unpaired.append(name)
            if set_id:
                is_unreviewed = not change or change.source != "reviewed"
                score = (
                    value if (value := p_wrong.get(name, 2)) <= 1 else 2
                )  # Unlabelled rows come last.
                sets[set_id].append(_Member(_SPLIT_ORDER[split], is_unreviewed, score, name))
        return cls([sorted(members) for members in sets.values()], unpaired)

    def drop_copies(self, duplicates: bool, leaks: bool) -> dict[str, Change]:
        """`duplicates` keeps one image of each set. `leaks` keeps one split of each set."""
        dropped = dict.fromkeys(self.unpaired_leaks if leaks else (), "leak")
        for kept, *rest in self.sets:
            for member in rest:
                if member.split_rank != kept.split_rank:
                    dropped[member.name] = "leak"
                elif duplicates:
                    dropped[member.name] = "duplicate"
        return {name: Change("", reason) for name, reason in dropped.items()}
