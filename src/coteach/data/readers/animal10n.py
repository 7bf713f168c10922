"""ANIMAL-10N: flat directories with the label in each file name, or fixed-size records."""

import re

from coteach.data.listing import Listing, ReadOptions, Row, Rows, check_row_count, escape_file_name
from coteach.data.sources import Source, filesystem
from coteach.data.sources.paths import DataPath
from coteach.data.walk import walk_directory
from coteach.errors import CoteachError

CLASSES = (
    *("cat", "lynx", "wolf", "coyote", "cheetah"),
    *("jaguar", "chimpanzee", "orangutan", "hamster", "guinea pig"),
)
SIDE = 64
_HEADER_BYTES, _PIXEL_BYTES = 8, 3 * SIDE * SIDE
_DIRECTORIES = {"training": "train", "testing": "test"}
_BINARIES = {"data_batch_1.bin": "train", "test_batch.bin": "test"}
_LABELLED = re.compile(r"(\d)_[^/]*", re.ASCII)


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    for splits, read_rows in ((_DIRECTORIES, _read_directory_rows), (_BINARIES, _read_record_rows)):
        parts = [path] if path.name in splits else [path / name for name in splits]
        found = [
            read_rows(
                part, "" if part == path and part.is_dir() else f"{part.name}", splits[part.name]
            )
            for part in parts
            if part.exists()
        ]
        if found and all(found):
            return Listing(
                "ANIMAL-10N", path, Rows.collect(row for rows in found for row in rows), CLASSES
            )
    return None


def _read_directory_rows(directory: DataPath, prefix: str, split: str) -> list[Row]:
    if not directory.is_dir():
        return []
    tree = walk_directory(directory)
    names = tree.images
    matches = [_LABELLED.fullmatch(name) for name in names]
    if 2 * sum(map(bool, matches)) <= len(names):
        return []
    return [
        Row(
            escape_file_name(f"{prefix}/{name}" if prefix else name),
            Source(str(directory / name)),
            CLASSES[int(match[1])] if match else "",
            split,
            problem=tree.problems.get(name, ""),
        )
        for name, match in zip(names, matches, strict=True)
    ]


def _read_record_rows(path: DataPath, prefix: str, split: str) -> list[Row]:
    record_bytes = _HEADER_BYTES + _PIXEL_BYTES
    count, rest = divmod(filesystem.stat_path(str(path)).size, record_bytes)
    if rest or not count:
        raise CoteachError(f"{path} is not whole ANIMAL-10N records of {record_bytes:,} bytes")
    check_row_count(count, path)
    rows = []
    with path.open("rb") as file:
        for number in range(count):
            file.seek(number * record_bytes + 4)  # past the id
            label = int.from_bytes(file.read(4), "big")
            if label >= len(CLASSES):
                raise CoteachError(f"record {number} of {path} has the label {label}, not 0 to 9")
            source = Source(str(path), file.tell(), _PIXEL_BYTES, raw_side=SIDE)
            rows.append(Row(f"{prefix}#{number}", source, CLASSES[label], split))
    return rows
