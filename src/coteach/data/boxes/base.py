"""The types and checks that the formats of detection data share."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from coteach.data.labels import ClassMatcher
from coteach.data.sources.paths import DataPath
from coteach.data.splits import find_split
from coteach.errors import CoteachError, quote_name

PROBE_COUNT = 40  # files that are read to detect a format


class Box(NamedTuple):
    image: str  # its name
    path: str  # of the image; empty if it was not found
    label: str
    edges: Sequence[float]  # left, top, right, bottom
    # The image's declared width and height, or zeros. None if `edges` are fractions.
    size: Sequence[float] | None
    problem: str = ""


class AnnotationFile(NamedTuple):
    path: DataPath
    split: str
    boxes: list[Box]
    classes: list[str]  # in the format's own order, if it has one
    # Returns the file's content with new labels by box index. An empty label removes the box.
    rewrite: Callable[[Mapping[int, str]], bytes]
    # The index of each box for `rewrite`, if `boxes` are only a part of the file.
    indices: Sequence[int] = ()


def compute_bounds(coordinates: Sequence[float]) -> list[float]:
    """Return the edges of the bounding box of the points x1, y1, x2, y2…"""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def select_probes[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return at most `PROBE_COUNT` evenly spaced items."""
    return items[:: 1 + len(items) // PROBE_COUNT]


def get_stem(name: str) -> str:
    return name.rpartition("/")[2].rsplit(".", 1)[0]


def find_path_split(name: str, default: str = "train") -> str:
    """Return the split in the last component of `name` that has one."""
    return next(filter(None, map(find_split, reversed(name.split("/")))), default)


def find_class_code[Code](codes: Mapping[str, Code], label: str, path: DataPath) -> Code:
    if (name := ClassMatcher(codes).find_class(label)) is None:
        raise CoteachError(f"{path} has no number for the class {quote_name(label)}")
    return codes[name]


def build_mapping[Key: Hashable, Value](
    items: Iterable[tuple[Key, Value]], describe_conflict: Callable[[Key, Value, Value], str]
) -> dict[Key, Value]:
    """Build a dictionary, and raise `CoteachError` if a key has two different values."""
    mapping: dict[Key, Value] = {}
    for key, value in items:
        if mapping.setdefault(key, value) != value:
            raise CoteachError(describe_conflict(key, mapping[key], value))
    return mapping


def check_distinct_names(classes: Iterable[tuple[Hashable, str]], path: object) -> None:
    """`classes` are the ids and names in use. Two ids with one name would merge their classes."""
    build_mapping(
        ((name, code) for code, name in classes),
        lambda name, first, second: (
            f"{path} gives the name {quote_name(name)} to the class ids {quote_name(first)} and "
            f"{quote_name(second)}; "
            "rename one of them"
        ),
    )
