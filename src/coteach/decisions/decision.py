"""One decision about an image or a class."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import PureWindowsPath
from typing import Literal, Self

from msgspec import Struct, structs

SPOT_CHECK = "spot-check"
TIME_RESOLUTION = timedelta(microseconds=1)

Action = Literal["label", "drop", "withdraw", ""]  # empty: a table's row that only holds notes
# What a decision is about: an image's digest, its name if it concerns one copy, and a class or tag.
Key = tuple[bytes, str, str]


class Decision(Struct, frozen=True, omit_defaults=True):
    """Field names are stored keys, in the state of a run's corrections."""

    image: str
    label: str = ""
    action: Action = "label"
    source: str = "review"
    digest: bytes = b""
    box: str = ""  # a region of the image; empty for all of it
    answered: str = ""  # the label that the data gave
    column: str = ""  # the label column; empty for class directories
    shown: str = ""  # the label that a spot check showed
    adds_class: bool = False
    copy_count: int = 1  # of identical images, if this drops only one of them
    time: datetime | None = None
    notes: dict[str, str] = {}  # the user's own columns
    renamed_class: str = ""  # a class that becomes `label`; such a decision reviews no image
    id: str = ""
    task: str = ""  # the id of the `Task` on which it was made
    withdraws: str = ""  # for the action "withdraw": the ids of decisions, separated by spaces
    origin: str = ""  # identifies the table that was passed, and its row
    was_reviewed: bool = False  # whether the data marked `answered` as a reviewed label
    sample_size: int = 0  # of its spot check
    fingerprint: str = ""  # a perceptual hash of the image
    tag: str = ""  # It settles this tag alone: as present if `label` equals it, and else as absent.

    @property
    def key(self) -> Key:
        if self.renamed_class:
            return b"", "", self.renamed_class
        return self.digest, self.image if self.copy_count > 1 else "", self.tag

    @property
    def verdict(self) -> tuple[str, str]:
        return self.action, self.label if self.action == "label" else ""

    def assign_id(self) -> Self:
        """The id depends on the content alone, so two clones that import a row give it one id."""
        assert self.time is not None
        content: tuple[str, ...] = (
            self.digest.hex(),
            self.renamed_class,
            self.withdraws,
            *self.verdict,
        )
        content += (self.tag,) * bool(self.tag)
        name = make_portable(self.image) if self.copy_count > 1 else ""
        return structs.replace(self, id=compute_id("d", *content, name, self.time.isoformat()))

    def build_withdrawal(self, replaced: Iterable["Decision"] = ()) -> "Decision":
        """It also withdraws the older decisions that this one has `replaced`."""
        ids, time = " ".join(sorted({self.id, *(d.id for d in replaced)})), datetime.now(UTC)
        withdrawal = Decision(self.image, "", "withdraw", digest=self.digest, time=time)
        return structs.replace(withdrawal, withdraws=ids).assign_id()


def compute_id(prefix: str, *parts: str) -> str:
    """The prefix keeps a spreadsheet from reading the id as a number."""
    return prefix + hashlib.sha256("\0".join(parts).encode()).hexdigest()[:15]


def make_portable(name: str) -> str:
    """Cuts an absolute path to its last three parts, such as split, class and file."""
    if name[:1] not in {"/", "\\"} and name[1:3] not in {":/", ":\\"}:
        return name
    return "/".join(PureWindowsPath(name).parts[1:][-3:])
