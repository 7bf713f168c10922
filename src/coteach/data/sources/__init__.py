"""Where an image's bytes are, and how to fetch them."""

import contextlib
import functools
import io
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from coteach.config import limits
from coteach.data.sources import archives, filesystem, objects
from coteach.data.sources.info import FileInfo
from coteach.data.sources.parquet import read_embedded
from coteach.errors import UnreadableImageError, summarise_error
from coteach.urls import is_url

_container_lock = threading.Lock()


class Source(NamedTuple):
    """A whole file, `length` bytes of one from `start`, or row `start` of a Parquet `column`."""

    path: str  # may be a URL, and may lead into an archive
    start: int = 0
    length: int = 0
    column: str = ""
    raw_side: int = 0  # not encoded: 3 × side × side bytes, channel first
    box: str = ""  # a region: left, top, right and bottom, as shares of the upright image
    extent: str = ""  # of an archive's member, if known


def read_bytes(source: Source) -> bytes:
    try:
        if source.column:
            content = read_embedded(source.path, source.column, source.start)
            _check_size(len(content))
            return content
        info = stat_file(source)
        if not (member := archives.split_path(source.path)):
            return objects.read_range(source.path, source.start, source.length or info.size)
        if not source.length:
            return archives.read_member(*member, limits.MAX_IMAGE_BYTES, source.extent)
        with _container_lock:
            return _read_container(*member, info)[source.start : source.start + source.length]
    except OSError as error:
        raise UnreadableImageError(_describe_os_error(error)) from error


def open_source(source: Source) -> BinaryIO:
    """For reading a header, with as little of the rest as the source allows."""
    if source.column or source.length or archives.split_path(source.path):
        return io.BytesIO(read_bytes(source))
    return objects.open_object(source.path)


def stat_file(source: Source) -> FileInfo:
    """Also makes the checks that need no more than `stat`."""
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
    """Whether reading it waits for the network, and can run concurrently with other reads."""
    return not source.column and is_url(source.path)


def add_extent(source: Source) -> Source:
    """So that another process can read an archive's member without loading the index."""
    if source.extent or source.column or source.length:
        return source
    member = archives.split_path(source.path)
    return source._replace(extent=archives.find_extent(*member)) if member else source


def unpack_embedded(sources: Sequence[Source], pack: Path) -> list[Source]:
    """The same images with those embedded in Parquet copied to `pack`, for random access."""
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
    """A member that holds many images, and cannot be decompressed in part."""
    return archives.read_member(archive, name, limits.MAX_MEMBER_BYTES)


def _describe_os_error(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "file not found"
    return f"cannot be read: {error.strerror or summarise_error(error)}"


def _check_size(size: int) -> None:
    if size == 0:
        raise UnreadableImageError("empty file")
    if size > limits.MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"over the limit of {limits.MAX_IMAGE_BYTES >> 20} MiB a file")
