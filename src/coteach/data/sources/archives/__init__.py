"""Zip and tar files, read in place. The path of a member is `ARCHIVE/NAME`."""

import errno
import itertools
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from coteach.data.sources.archives import tar_format, zip_format
from coteach.data.sources.archives.members import Extent, Member
from coteach.data.sources.info import DIRECTORY, FileInfo
from coteach.data.sources.objects import is_object, read_range, stat_object
from coteach.parallel import SliceMapper, map_ordered

SUFFIXES = (".zip", ".tar")
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
CONCURRENT_SCANS = 4

_SUFFIX = re.compile(r"\.(?:zip|tar)(?=[/\\]|\Z)", re.IGNORECASE)


class Index:
    def __init__(self, members: list[Member]) -> None:
        self.members = members  # in the archive's order; a name may repeat, and the last counts
        self.files = {member.name: member for member in members if member.name}
        self.directories: dict[str, set[str]] = defaultdict(set, {"": set()})  # their children
        for path in self.files:
            is_new = True
            while path and is_new:
                path, _, name = path.rpartition("/")
                is_new = path not in self.directories
                self.directories[path].add(name)


_indexes: dict[str, Index] = {}
_locks: dict[str, threading.Lock] = {}


def clear_cache() -> None:
    _indexes.clear()


def has_indexes() -> bool:
    """Whether any archive has been listed since `clear_cache`."""
    return bool(_indexes)


def split_path(path: str) -> tuple[str, str] | None:
    """The archive and the member's name, which is empty for the archive itself; or else None."""
    for match in _SUFFIX.finditer(path):
        archive = path[: match.end()]
        if archive in _indexes or is_object(archive):
            return archive, path[match.end() + 1 :].replace("\\", "/")
    return None


def get_index(archive: str) -> Index:
    with _locks.setdefault(archive, threading.Lock()):
        if (index := _indexes.get(archive)) is None:
            index = _indexes[archive] = Index(_list_members(archive))
    return index


def load_indexes(paths: Iterable[str], map_slices: SliceMapper) -> None:
    """Make `get_index` free for these archives."""

    def list_archives(part: Sequence[str]) -> list[list[Member]]:
        return list(map_ordered(_list_members, part, CONCURRENT_SCANS, CONCURRENT_SCANS))

    paths = list(paths)
    listed = itertools.chain.from_iterable(map_slices(list_archives, paths))
    _indexes.update(zip(paths, map(Index, listed), strict=True))


def stat_member(archive: str, name: str, extent: str = "") -> FileInfo:
    """With the member's `extent`, the index is not needed."""
    if not extent and (not name or name in get_index(archive).directories):
        return DIRECTORY._replace(modified=stat_object(archive).modified)
    found = Extent.parse(extent) if extent else _find_member(archive, name).extent
    return stat_object(archive)._replace(size=found.size)


def find_extent(archive: str, name: str) -> str:
    """Empty for a member that is missing or unreadable."""
    member = get_index(archive).files.get(name)
    return member.extent.format() if member and not member.problem else ""


def read_member(archive: str, name: str, max_size: int, extent: str = "") -> bytes:
    """An `extent` that is outdated, because the archive was rewritten, is looked up again."""
    if extent and (content := _read_extent(archive, Extent.parse(extent), max_size)) is not None:
        return content
    member = _find_member(archive, name)
    content = member.content or _read_extent(archive, member.extent, max_size)
    if content is None:
        raise OSError(errno.EIO, "it fails the archive's checksum", f"{archive}/{name}")
    return content


def _is_zip(archive: str) -> bool:
    return archive.lower().endswith(".zip")


def _list_members(archive: str) -> list[Member]:
    return (zip_format if _is_zip(archive) else tar_format).list_members(archive)


def _find_member(archive: str, name: str) -> Member:
    if (member := get_index(archive).files.get(name)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{archive}/{name}")
    if member.problem:
        raise OSError(errno.EIO, member.problem, f"{archive}/{name}")
    return member


def _read_extent(archive: str, extent: Extent, max_size: int) -> bytes | None:
    if extent.size > max_size:
        reason = f"a file is over the limit of {max_size >> 20:,} MiB inside an archive"
        raise OSError(errno.EFBIG, reason, archive)
    stored = read_range(archive, extent.offset, extent.length)
    return (zip_format if _is_zip(archive) else tar_format).extract_content(stored, extent)
