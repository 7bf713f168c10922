"""A data set written as class directories."""

import contextlib
import itertools
import os
import re
import shutil
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from coteach import files
from coteach.data.columns import CHANGES_TABLE
from coteach.data.dataset import sort_rows
from coteach.data.images import decode_image
from coteach.data.labels import normalise_label
from coteach.data.listing import Listing, Row
from coteach.data.safe_csv import format_csv
from coteach.data.sources import Source, filesystem, is_remote_file, read_bytes
from coteach.data.sources.filesystem import map_requests
from coteach.data.tables.base import SOURCE_COLUMN
from coteach.data.walk import is_hidden_name
from coteach.data.writers.changes import Changes
from coteach.errors import UnreadableImageError

IGNORES_CASE = sys.platform in ("win32", "darwin")

# Reserved characters, a trailing dot or space, and the position before a device's name.
_RESERVED_ON_WINDOWS = re.compile(
    r'[:*?"<>|\\\x00-\x1f]|[. ]\Z|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z))', re.IGNORECASE
)


@contextlib.contextmanager
def stage_directory(out: Path, log: list[list[str]]) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `out`, with `log` as its `changes.csv`."""
    staging = out.absolute().with_name(f".{out.absolute().name}.{uuid.uuid4().hex[:8]}.tmp")
    staging.mkdir(parents=True)
    try:
        yield staging
        header = ["image", "original_image", "original_label", "label", SOURCE_COLUMN]
        (staging / CHANGES_TABLE).write_text(format_csv(header, log), "utf-8", "backslashreplace")
        if out.is_dir():  # It is empty, and Windows cannot rename over it.
            out.rmdir()
        staging.replace(out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def make_file_name(name: str) -> str:
    """Return `name` as a path component that this system allows."""
    return _RESERVED_ON_WINDOWS.sub("_", name) if files.IS_WINDOWS else name


def try_link(path: str, target: Path) -> bool:
    """Return False for a virtual file, or if the system refuses links, as Windows may."""
    if filesystem.is_virtual(path):
        return False
    try:
        target.symlink_to(path)
    except OSError:
        return False
    return True


def write_directories(listing: Listing, changes: Changes, out: Path, copy: bool) -> None:
    has_splits, log = any(row.split != "train" for row in listing.rows), list[list[str]]()
    rows = list(_merge_votes(listing))
    labels = [changes.get(row.name, row).label for row in rows]
    names = _name_directories([*(row.label for row in rows), *labels], listing.case_sensitive)
    is_remote = any(is_remote_file(row.source) for row in rows)
    contents = map_requests(_download_image, (row.source for row in rows), is_remote)
    with stage_directory(out, log) as staging:
        for row, label, content in zip(rows, labels, contents, strict=True):
            change = changes.get(row.name)
            directory = staging / (row.split if has_splits else "") / names[label]
            written = None if change and not label else _write_image(row, content, directory, copy)
            if change:
                new_name = written.relative_to(staging).as_posix() if written else ""
                log.append([new_name, row.name, row.label, label, change.source])


def _merge_votes(listing: Listing) -> Iterator[Row]:
    """Yield a row for each usable image of each split, with its majority label."""
    by_image: dict[tuple[Source, str], list[Row]] = defaultdict(list)
    for row in sort_rows(listing).rows:
        if not row.problem:
            by_image[row.source, row.split].append(row)
    for rows in by_image.values():
        votes = [row.label for row in rows if row.label]
        yield rows[0]._replace(label=rows[0].reviewed or max(votes, key=votes.count, default=""))


def _name_directories(labels: Iterable[str], case_sensitive: bool) -> dict[str, str]:
    """Return each label's directory name. Sanitised names stay distinct between classes."""
    names: dict[str, str] = {}
    owners: dict[str, str] = {}
    for label in sorted(set(labels), key=lambda label: (_make_visible_name(label) != label, label)):
        base, class_key = _make_visible_name(label), normalise_label(label, case_sensitive)
        candidates = itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2)))
        names[label] = next(
            name
            for name in candidates
            if owners.setdefault(name.casefold() if IGNORES_CASE else name, class_key) == class_key
        )
    return names


def _make_visible_name(label: str) -> str:
    """A typed label such as `../x` or `a/b` stays one visible directory inside the output."""
    name = make_file_name(label.replace("/", "_").replace("\\", "_"))
    return f"_{name}" if is_hidden_name(name) else name


def _download_image(source: Source) -> bytes | None:
    """Return None for a local or unreadable image."""
    with contextlib.suppress(UnreadableImageError):
        return read_bytes(source) if is_remote_file(source) else None
    return None


def _write_image(row: Row, content: bytes | None, directory: Path, copy: bool) -> Path | None:
    source = row.source
    whole_file = not source.column and not source.length
    name = make_file_name(Path(source.path).name) if whole_file else _make_visible_name(row.name)
    directory.mkdir(parents=True, exist_ok=True)
    target, number = directory / name, 1
    while os.path.lexists(target):
        number += 1
        target = directory / f"{Path(name).stem}-{number}{Path(name).suffix}"
    try:
        if source.raw_side:
            target = target.with_name(f"{target.name}.png")
            side = source.raw_side
            decode_image(content or read_bytes(source), side, side).save(target)
        elif copy or not whole_file or not try_link(source.path, target):
            target.write_bytes(content or read_bytes(source))
    except UnreadableImageError:
        return None
    return target
