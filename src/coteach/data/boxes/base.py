"""What the formats of detection data have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from coteach.data.images import decode_image
from coteach.data.labels import ClassMatcher
from coteach.data.sources import Source, read_bytes
from coteach.data.sources.paths import DataPath
from coteach.data.splits import find_split
from coteach.errors import CoteachError, UnreadableImageError


class Box(NamedTuple):
    image: str  # its name
    path: str  # of the image; empty if it was not found
    label: str
    region: str  # as `Source.box`; empty if it has no area
    problem: str = ""


class AnnotationFile(NamedTuple):
    path: DataPath
    split: str
    boxes: list[Box]
    classes: list[str]  # in the format's own order, if it has one
    # The file's content with new labels for some boxes, by index. An empty label removes the box.
    rewrite: Callable[[Mapping[int, str]], bytes]


def format_region(edges: Sequence[float], size: Sequence[float] = (1, 1)) -> str:
    """`edges` are left, top, right and bottom, in an image of `size`. They are clipped to it."""
    if not all(map(math.isfinite, edges)) or min(size) <= 0:
        return ""
    shares = [
        round(min(max(edge / side, 0), 1), 6)
        for edge, side in zip(edges, [*size, *size], strict=True)
    ]
    return (
        ",".join(f"{share:.6f}" for share in shares)
        if shares[2] > shares[0] and shares[3] > shares[1]
        else ""
    )


def complete_size(size: Sequence[float], path: str) -> Sequence[float]:
    """Some tools declare a size of 0, or none."""
    try:
        return (
            size
            if min(size) > 0 or not path
            else decode_image(read_bytes(Source(path)), 2**30).size
        )
    except UnreadableImageError:
        return 1, 1  # Reading the image fails again, where that is recorded.


def find_path_split(name: str, default: str = "train") -> str:
    """From the file's name, or else from the nearest directory."""
    return next(filter(None, map(find_split, reversed(name.split("/")))), default)


def find_class_code[Code](codes: Mapping[str, Code], label: str, path: DataPath) -> Code:
    if (name := ClassMatcher(codes).find_class(label)) is None:
        raise CoteachError(f"{path} has no number for the class {label!r}")
    return codes[name]


class ImageFinder:
    """An annotation file's image has its stem. Of several, the nearest path is taken."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for name in names:
            self._by_stem[PurePosixPath(name).stem].append(name)

    def find_image(self, annotation_name: str) -> str:
        path = PurePosixPath(annotation_name)
        candidates, parts = self._by_stem.get(path.stem, []), set(path.parent.parts)
        if split := find_path_split(str(path.parent), ""):  # Splits may repeat a stem.
            candidates = [
                n for n in candidates if find_path_split(n.rpartition("/")[0], split) == split
            ]
        return max(candidates, key=lambda name: len(parts & set(name.split("/"))), default="")
