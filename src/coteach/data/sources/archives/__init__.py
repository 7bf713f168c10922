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
from coteach.data.sources.objects import ObjectReader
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


class ArchiveReader:
    """Reads members, and caches the index of each archive. It is thread-safe."""

    def __init__(self, objects: ObjectReader, encoding: str) -> None:
        self._objects, self._encoding = objects, encoding
        self._indexes: dict[str, Index] = {}
        self._locks: dict[str, threading.Lock] = {}

    def has_indexes(self) -> bool:
        return bool(self._indexes)

    def split_path(self, path: str) -> tuple[str, str] | None:
        """Return the archive and the member's name, which is empty for the archive itself, or
        None if `path` does not lead into an archive."""
        for match in _SUFFIX.finditer(path):
            archive = path[: match.end()]
            if archive in self._indexes or self._objects.is_file(archive):
                return archive, path[match.end() + 1 :].replace("\\", "/")
        return None

    def get_index(self, archive: str) -> Index:
        with self._locks.setdefault(archive, threading.Lock()):
            if archive not in self._indexes:
                self._indexes[archive] = Index(self._list_members(archive))
        return self._indexes[archive]

    def load_indexes(self, paths: Iterable[str], map_slices: SliceMapper) -> None:
        """Cache the results of `get_index` for these archives, which are scanned concurrently."""

        def list_archives(part: Sequence[str]) -> list[list[Member]]:
            return list(map_ordered(self._list_members, part, CONCURRENT_SCANS, CONCURRENT_SCANS))

        paths = list(paths)
        listed = itertools.chain.from_iterable(map_slices(list_archives, paths))
        self._indexes.update(zip(paths, map(Index, listed), strict=True))

    def stat_member(self, archive: str, name: str, extent: str = "") -> FileInfo:
        """The index is not loaded if the member's `extent` is given."""
        if not extent and (not name or name in self.get_index(archive).directories):
            return DIRECTORY
        found = Extent.parse(extent) if extent else self._find_member(archive, name).extent
        return self._objects.stat_object(archive)._replace(size=found.size)

    def find_extent(self, archive: str, name: str) -> str:
        """The result is empty for a member that is missing or unreadable."""
        member = self.get_index(archive).files.get(name)
        return member.extent.format() if member and not member.problem else ""

    def read_member(
        self, archive: str, name: str, max_size: int, extent: str = "", stored: bytes = b""
    ) -> bytes:
        """`stored` holds the bytes at `extent`, if they have been downloaded. An `extent` that is
        outdated, because the archive was rewritten, is looked up again."""
        if extent:
            content = self._read_extent(archive, Extent.parse(extent), max_size, stored)
            if content is not None:
                return content
        member = self._find_member(archive, name)
        content = member.content or self._read_extent(archive, member.extent, max_size)
        if content is None:
            raise OSError(errno.EIO, "it fails the archive's checksum", f"{archive}/{name}")
        return content

    def _list_members(self, archive: str) -> list[Member]:
        archive_format = zip_format if _is_zip(archive) else tar_format
        members: list[Member] = archive_format.list_members(self._objects, archive, self._encoding)
        return members

    def _find_member(self, archive: str, name: str) -> Member:
        if (member := self.get_index(archive).files.get(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{archive}/{name}")
        if member.problem:
            raise OSError(errno.EIO, member.problem, f"{archive}/{name}")
        return member

    def _read_extent(
        self, archive: str, extent: Extent, max_size: int, stored: bytes = b""
    ) -> bytes | None:
        if extent.size > max_size:
            reason = f"a file is over the limit of {max_size >> 20:,} MiB inside an archive"
            raise OSError(errno.EFBIG, reason, archive)
        stored = stored or self._objects.read_range(archive, extent.offset, extent.length)
        return (zip_format if _is_zip(archive) else tar_format).extract_content(stored, extent)


def _is_zip(archive: str) -> bool:
    return archive.lower().endswith(".zip")
