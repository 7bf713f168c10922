"""One namespace for local files, remote objects and the members of archives. Paths are strings."""

import contextlib
import io
from collections.abc import Iterable
from typing import BinaryIO

from coteach.config import limits
from coteach.data.sources import archives, objects, remote
from coteach.data.sources.info import FileInfo
from coteach.urls import is_url


def clear_caches() -> None:
    """Data may change between two calls in one process."""
    remote.clear_cache()
    archives.clear_cache()


def is_virtual(path: str) -> bool:
    """Whether the operating system cannot resolve `path`, or would not take it for a directory."""
    return is_url(path) or archives.split_path(path) is not None


def stat_path(path: str, extent: str = "") -> FileInfo:
    """An archive is a directory."""
    if member := archives.split_path(path):
        return archives.stat_member(*member, extent)
    return objects.stat_object(path)


def is_file(path: str) -> bool:
    """True also for an archive's member that cannot be read."""
    if member := archives.split_path(path):
        return bool(member[1]) and member[1] in archives.get_index(member[0]).files
    return objects.is_object(path)


def get_modified_time(path: str) -> float:
    """In seconds since the epoch; 0 if unknown."""
    with contextlib.suppress(OSError):
        return stat_path(path).modified
    return 0


def list_directory(path: str) -> dict[str, bool]:
    """Whether each child of a virtual directory is a directory. An archive counts as a file."""
    if member := archives.split_path(path):
        directories, name = archives.get_index(member[0]).directories, member[1]
        prefix = f"{name}/" if name else ""
        return {child: prefix + child in directories for child in directories.get(name, ())}
    return {name: info.is_directory for name, info in remote.list_directory(path).items()}


def open_file(path: str) -> BinaryIO:
    """A member of an archive is decompressed into memory."""
    if member := archives.split_path(path):
        return io.BytesIO(archives.read_member(*member, limits.MAX_MEMBER_BYTES))
    return objects.open_object(path)


def prefetch_directories(paths: Iterable[str]) -> None:
    """List remote directories concurrently, ahead of their use."""
    remote.prefetch_listings(p for p in paths if is_url(p) and not archives.split_path(p))


def prefetch_files(paths: Iterable[str]) -> None:
    """Fetch the metadata of remote files concurrently, ahead of its use."""
    remote.prefetch_infos(p for p in paths if is_url(p) and not archives.split_path(p))
