"""Where an image's bytes are, and how to fetch them."""

import contextlib
import functools
import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from coteach.config import limits
from coteach.data.sources import filesystem
from coteach.data.sources.archives.members import Extent
from coteach.data.sources.info import FileInfo
from coteach.data.sources.parquet import read_embedded
from coteach.data.sources.ranges import ByteRange, download_ranges
from coteach.data.sources.store import get_store
from coteach.errors import FILE_NOT_FOUND, UnreadableImageError, summarise_error
from coteach.urls import is_url

_container_lock = threading.Lock()


class Source(NamedTuple):
    """A whole file, `length` bytes of one from `start`, or row `start` of a Parquet `column`."""

    path: str  # may be a URL, and may lead into an archive
    start: int = 0
    length: int = 0
    column: str = ""
    raw_side: int = 0  # not encoded: 3 × side × side bytes, channel first
    box: str = ""  # a region: left, top, right and bottom, as fractions of the upright image
    extent: str = ""  # of an archive's member, if known


def read_bytes(source: Source, stored: bytes = b"") -> bytes:
    """Return the encoded image. `stored` holds the bytes at its extent, if already downloaded."""
    store = get_store()
    try:
        if source.column:
            content = read_embedded(source.path, source.column, source.start)
            _check_size(len(content))
            return content
        info = stat_file(source)
        if not (member := store.archives.split_path(source.path)):
            return store.objects.read_range(source.path, source.start, source.length or info.size)
        if not source.length:
            return store.archives.read_member(
                *member, limits.MAX_IMAGE_BYTES, source.extent, stored
            )
        with _container_lock:
            return _read_container(*member, info)[source.start : source.start + source.length]
    except OSError as error:
        raise UnreadableImageError(_describe_os_error(error)) from error


def read_sources(sources: Sequence[Source]) -> Iterator[bytes | UnreadableImageError]:
    """Yield the content or the error of each source, in order. Remote files are read concurrently,
    and adjacent members of a remote archive share a request."""

    def read_source(item: tuple[Source, bytes]) -> bytes | UnreadableImageError:
        try:
            return read_bytes(*item)
        except UnreadableImageError as error:
            return error.with_traceback(None)

    if not sources or not all(map(is_remote_file, sources)):
        return (read_source((source, b"")) for source in sources)
    ranges = list(map(_find_member_range, sources))
    downloads = download_ranges(get_store().remote, filter(None, ranges))
    stored = (next(downloads) if item else b"" for item in ranges)
    return filesystem.map_requests(read_source, zip(sources, stored, strict=True))


def sort_for_reading(sources: Iterable[Source]) -> list[Source]:
    """Sort into storage order: the rows of a Parquet file by index, and members by offset."""

    def make_sort_key(source: Source) -> Source:
        if member_range := _find_member_range(source):
            return Source(member_range.url, member_range.start, box=source.box, extent=source.path)
        return source

    return sorted(sources, key=make_sort_key)


def _find_member_range(source: Source) -> ByteRange | None:
    if not source.extent or not (member := filesystem.split_archive_path(source.path)):
        return None
    extent = Extent.parse(source.extent)
    if extent.size > limits.MAX_IMAGE_BYTES:
        return None
    return ByteRange(member[0], extent.offset, extent.offset + extent.length)


def open_source(source: Source) -> BinaryIO:
    """Open an image to read its header, fetching as little else as the source allows."""
    if source.column or source.length or filesystem.split_archive_path(source.path):
        return io.BytesIO(read_bytes(source))
    return get_store().objects.open_object(source.path)


def stat_file(source: Source) -> FileInfo:
    """Return the metadata of the source's file, after checking its type and size."""
    try:
        info = filesystem.stat_path(source.path, source.extent)
    except OSError as error:
        raise UnreadableImageError(_describe_os_error(error)) from error
    if not info.is_file:
        raise UnreadableImageError("not a regular file")
    if not source.column:
        _check_size(source.length or info.size)
    return info


def is_remote_file(source: Source) -> bool:
    """Return whether reading `source` needs a request that can run concurrently with others."""
    return not source.column and is_url(source.path)


def add_extent(source: Source) -> Source:
    """Add a member's extent, with which another process reads it without the archive's index."""
    if source.extent or source.column or source.length:
        return source
    member = filesystem.split_archive_path(source.path)
    return source._replace(extent=get_store().archives.find_extent(*member)) if member else source


def unpack_embedded(sources: Sequence[Source], pack: Path) -> list[Source]:
    """Copy images embedded in Parquet to `pack` for random access, and return the new sources."""
    packed = {}
    with pack.open("ab") as file:
        for source in sorted({source for source in sources if source.column}):
            # An unreadable one stays as it is, and fails again where failures are recorded.
            with contextlib.suppress(UnreadableImageError):
                content = read_bytes(source)
                packed[source] = Source(str(pack), file.tell(), len(content))
                file.write(content)
    return [packed.get(source, source) for source in sources]


@functools.lru_cache(maxsize=2)
def _read_container(archive: str, name: str, _info: FileInfo) -> bytes:
    """Read a member that holds many images, and cannot be decompressed in part."""
    return get_store().archives.read_member(archive, name, limits.MAX_MEMBER_BYTES)


def _describe_os_error(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return FILE_NOT_FOUND
    return f"cannot be read: {error.strerror or summarise_error(error)}"


def _check_size(size: int) -> None:
    if size == 0:
        raise UnreadableImageError("empty file")
    if size > limits.MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"over the limit of {limits.MAX_IMAGE_BYTES >> 20} MiB a file")
