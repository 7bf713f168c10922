"""One namespace for local files, remote objects and the members of archives. Paths are strings."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from coteach.config import limits
from coteach.data.sources.info import FileInfo
from coteach.data.sources.remote import map_concurrently
from coteach.data.sources.store import get_store
from coteach.urls import is_url


def map_requests[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], is_remote: bool = True
) -> Iterator[Result]:
    """Like `map`. If `is_remote`, calls run concurrently and share the caller's store."""
    if not is_remote:
        return map(function, items)
    return map_concurrently(get_store().bind_function(function), items)


def split_archive_path(path: str) -> tuple[str, str] | None:
    """Return the archive and the member's name, or None if `path` leads into no archive."""
    return get_store().archives.split_path(path)


def is_virtual(path: str) -> bool:
    """Return whether `path` is a URL, an archive, or a path inside an archive."""
    return is_url(path) or split_archive_path(path) is not None


def stat_path(path: str, extent: str = "") -> FileInfo:
    """Return the metadata of `path`. An archive counts as a directory."""
    if member := split_archive_path(path):
        return get_store().archives.stat_member(*member, extent)
    return get_store().objects.stat_object(path)


def is_file(path: str) -> bool:
    """The result is also true for an archive's member that cannot be read."""
    if member := split_archive_path(path):
        return bool(member[1]) and member[1] in get_store().archives.get_index(member[0]).files
    return get_store().objects.is_file(path)


def list_directory(path: str) -> dict[str, bool]:
    """Map each child of a virtual directory to whether it is a directory. An archive is not."""
    if member := split_archive_path(path):
        directories, name = get_store().archives.get_index(member[0]).directories, member[1]
        prefix = f"{name}/" if name else ""
        return {child: prefix + child in directories for child in directories.get(name, ())}
    return {
        name: info.is_directory for name, info in get_store().remote.list_directory(path).items()
    }


def open_file(path: str) -> BinaryIO:
    """A member of an archive is decompressed into memory."""
    if member := split_archive_path(path):
        return io.BytesIO(get_store().archives.read_member(*member, limits.MAX_MEMBER_BYTES))
    return get_store().objects.open_object(path)


def prefetch_directories(paths: Iterable[str]) -> None:
    """List remote directories concurrently, ahead of their use."""
    get_store().remote.prefetch_listings(
        p for p in paths if is_url(p) and not split_archive_path(p)
    )


def prefetch_files(paths: Iterable[str]) -> None:
    """Fetch the metadata of remote files concurrently, ahead of its use."""
    get_store().remote.prefetch_infos(p for p in paths if is_url(p) and not split_archive_path(p))
