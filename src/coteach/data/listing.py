"""What a reader finds, before labels are interpreted."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from coteach.config import limits
from coteach.config.settings import Settings
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath, parse_path
from coteach.errors import CoteachError
from coteach.parallel import SliceMapper, map_unsliced


class Row(NamedTuple):
    name: str  # as the user spells it
    source: Source
    label: str = ""  # empty: unlabelled
    split: str = "train"
    group: str = ""
    problem: str = ""  # why it cannot be used, where the reader already knows
    reviewed: str = ""  # a person's label, which overrides `label`
    digest: bytes = b""  # of the image's content, once that is known
    annotator: str = ""
    weight: str = ""  # in training; empty means 1


@dataclass(frozen=True)
class Rows:
    """One list for each field of `Row`. Replacing a column shares the others."""

    names: list[str]
    sources: list[Source]
    labels: list[str]
    splits: list[str]
    groups: list[str]
    problems: list[str]
    reviewed: list[str]
    digests: list[bytes]
    annotators: list[str]
    weights: list[str]

    @classmethod
    def collect(cls, rows: Iterable[Row]) -> Self:
        columns: list[list[Any]] = [[] for _ in Row._fields]
        for row in rows:
            for column, value in zip(columns, row, strict=True):
                column.append(value)
        return cls(*columns)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Row]:
        return map(Row, *vars(self).values())

    def __getitem__(self, index: int) -> Row:
        return Row(*(column[index] for column in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(list.__add__, vars(self).values(), vars(other).values()))

    def get_group_ids(self) -> np.ndarray:
        """Return an id for each row, which the rows of one group share."""
        first: dict[str, int] = {}
        numbers = (first.setdefault(g, i) if g else i for i, g in enumerate(self.groups))
        return np.fromiter(numbers, np.int64, len(self))

    def select(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        return type(self)(*([column[i] for i in indices] for column in vars(self).values()))


@dataclass(frozen=True)
class Listing:
    layout: str
    path: DataPath
    rows: Rows
    class_order: Sequence[str] = ()
    columns: dict[str, str] = field(default_factory=dict)  # role: column
    header: Sequence[str] = ()  # all of a table's columns
    case_sensitive: bool = False  # whether `A` and `a` are two classes
    is_ordered: bool = False  # whether `class_order` is one of grades
    has_images: bool = True  # False for labels that come with arrays alone
    declared_classes: Sequence[str] = ()  # which need have no image
    is_multi_label: bool = False  # Each label is then a set of tags; see `data/tags.py`.
    # By image name: the tags that its one-hot row leaves empty, and those that are decided.
    unknown_tags: dict[str, frozenset[str]] = field(default_factory=dict)
    reviewed_tags: dict[str, frozenset[str]] = field(default_factory=dict)
    # By image name: the label that wins if it is among tied votes.
    tie_breakers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadOptions:
    label_column: str | None = None
    image_column: str | None = None
    group_column: str | None = None
    encoding: str = "utf-8-sig"
    need_labels: bool = True
    # What an earlier command used, by role; taken where the table has it and no flag is set.
    default_columns: dict[str, str] = field(default_factory=dict)
    image_directory: DataPath | None = None
    case_sensitive: bool | None = None
    class_depth: int | None = None
    group_pattern: str | None = None
    default_group_pattern: str | None = None  # as `default_columns`
    annotator_column: str | None = None
    weight_column: str | None = None
    class_order: str | None = None
    need_images: bool = True
    map_slices: SliceMapper = map_unsliced  # divides the scanning of archives among ranks
    box_orientation: str = "auto"
    classes: str | None = None
    multi_label: bool | None = None

    @classmethod
    def from_settings(cls, settings: Settings, map_slices: SliceMapper = map_unsliced) -> Self:
        directory = settings.image_directory
        return cls(
            settings.label_column,
            settings.image_column,
            settings.group_column,
            settings.encoding,
            image_directory=parse_path(directory) if directory else None,
            case_sensitive=settings.case_sensitive,
            class_depth=settings.class_depth,
            group_pattern=settings.group_pattern,
            annotator_column=settings.annotator_column,
            weight_column=settings.weight_column,
            class_order=settings.class_order,
            map_slices=map_slices,
            box_orientation=settings.box_orientation,
            classes=settings.classes,
            multi_label=settings.multi_label,
        )

    def inherit(
        self, columns: dict[str, str], settings: dict[str, Any], case_sensitive: bool
    ) -> Self:
        """Return these options with a run's columns and settings as their defaults."""
        return replace(
            self,
            default_columns=columns,
            box_orientation=settings.get("box_orientation", "auto")
            if self.box_orientation == "auto"
            else self.box_orientation,
            multi_label=bool(settings.get("multi_label")),
            default_group_pattern=settings.get("group_pattern"),
            case_sensitive=case_sensitive if self.case_sensitive is None else self.case_sensitive,
        )


def normalise_image_name(name: str) -> str:
    """Return a key that is equal for the spellings of one name on different systems."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/")).removeprefix("./")


def escape_file_name(file_name: str) -> str:
    """Escape the undecodable bytes of a file name, so that it can be written as UTF-8."""
    return (
        file_name if file_name.isascii() else file_name.encode(errors="backslashreplace").decode()
    )


def check_row_count(count: int, path: DataPath) -> None:
    if count > limits.MAX_ROWS:
        raise CoteachError(f"{path} is over the limit of {limits.MAX_ROWS:,} images or rows")
