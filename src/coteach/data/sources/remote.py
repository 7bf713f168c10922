"""Objects behind a URL, through fsspec. Metadata is cached until `clear_cache`.

A missing object raises FileNotFoundError. Any other failure raises StorageError, which stops the
command: an outage must not be recorded as unreadable images.
"""

import contextlib
import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from http import HTTPStatus
from typing import Any

from coteach.data.sources.info import DIRECTORY, FileInfo
from coteach.errors import AccessError, StorageError, summarise_error
from coteach.parallel import map_ordered
from coteach.shell import join_command
from coteach.urls import get_protocol, is_url, remove_queries

CONNECTION_COUNT = 32
MIN_OBJECTS_FOR_LISTING = 64  # Fewer objects of one directory are queried individually.

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "http"}
_TIME_KEYS = ("LastModified", "mtime", "last_modified")
_VERSION_KEYS = ("ETag", "etag", "blob_id", *_TIME_KEYS)

_listings: dict[str, dict[str, FileInfo]] = {}  # by the directory's URL, then by name
_infos: dict[str, FileInfo | None] = {}  # of objects that were queried individually
_filesystems: dict[tuple[int, str], Any] = {}  # by process id: a client does not survive a fork
_connection_lock = threading.Lock()


def clear_cache() -> None:
    _listings.clear()
    _infos.clear()
    for filesystem in _filesystems.values():
        filesystem.invalidate_cache()
    _filesystems.clear()


def map_requests[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], is_remote: bool = True
) -> Iterator[Result]:
    """Like `map`; concurrent if `function` waits for the network."""
    if not is_remote:
        return map(function, items)
    return map_ordered(function, items, 2 * CONNECTION_COUNT, CONNECTION_COUNT)


def stat_object(url: str) -> FileInfo:
    directory, _, name = url.rpartition("/")
    if _listings.get(url):
        return DIRECTORY
    listing = _listings.get(directory)
    info = _query_object(url) if listing is None else listing.get(name)
    if info is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    return info


def list_directory(url: str) -> dict[str, FileInfo]:
    """Empty if there is no such directory. An HTTP server has no directories."""
    if (listing := _listings.get(url)) is not None:
        return listing
    if get_protocol(url).startswith("http"):
        return {}
    listing = {}
    with contextlib.suppress(FileNotFoundError), _connect(url) as (filesystem, path):
        for details in filesystem.ls(path, detail=True):
            parent, _, name = details["name"].removesuffix("/").rpartition("/")
            # Consoles create an empty object under a directory's own name.
            is_child = parent.strip("/") == path.strip("/") and name not in ("", ".", "..")
            if is_child and listing.get(name) is not DIRECTORY:
                listing[name] = _parse_details(details, url)
    _listings[url] = listing
    return listing


def prefetch_listings(paths: Iterable[str]) -> None:
    """Local paths are ignored."""
    if urls := [path for path in paths if is_url(path) and path not in _listings]:
        list(map_requests(list_directory, urls))


def prefetch_infos(paths: Iterable[str]) -> None:
    """Make `stat_object` free for these paths. Local ones are ignored."""
    by_directory = defaultdict(set)
    for url in filter(is_url, paths):
        by_directory[url.rpartition("/")[0]].add(url)
    with contextlib.suppress(AccessError):  # Reading may be permitted where listing is not.
        prefetch_listings(
            d for d, urls in by_directory.items() if len(urls) >= MIN_OBJECTS_FOR_LISTING
        )
    if unlisted := [u for d, urls in by_directory.items() if d not in _listings for u in urls]:
        list(map_requests(_query_object, unlisted))


def read_range(url: str, start: int, length: int) -> bytes:
    """Shorter than `length` if the object ends first."""
    with _connect(url) as (filesystem, path):
        content: bytes = filesystem.cat_file(path, start=start, end=start + length)
    if len(content) > length:
        raise StorageError(f"cannot read {url}: the server does not support range requests")
    return content


def _query_object(url: str) -> FileInfo | None:
    with contextlib.suppress(KeyError):
        return _infos[url]
    info = None
    with contextlib.suppress(FileNotFoundError), _connect(url) as (filesystem, path):
        info = _parse_details(filesystem.info(path), url)
    _infos[url] = info
    return info


def _parse_details(details: dict[str, Any], url: str) -> FileInfo:
    if details["type"] == "directory":
        return DIRECTORY
    if (size := details.get("size")) is None:
        raise StorageError(f"cannot read {url}: the server does not report its size")
    version = next(filter(None, map(details.get, _VERSION_KEYS)), None)
    time = next(filter(None, map(details.get, _TIME_KEYS)), 0)
    modified = time.timestamp() if isinstance(time, datetime) else time
    return FileInfo(
        size, f"{size} {version}" if version else "", modified if isinstance(modified, float) else 0
    )


@contextlib.contextmanager
def _connect(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the filesystem and its path for `url`, and translate the errors of the block."""
    try:
        key = os.getpid(), "/".join(url.split("/", 3)[:3])
        with _connection_lock:
            if (filesystem := _filesystems.get(key)) is None:
                filesystem = _filesystems[key] = _create_filesystem(url)
        yield filesystem, filesystem._strip_protocol(url)
    except StorageError:
        raise
    except Exception as error:  # The clients' errors share no base class.
        # fsspec's HTTP client reports every failure as a missing file.
        cause = error.__cause__ if get_protocol(url).startswith("http") else None
        is_missing = cause is None or getattr(cause, "status", None) == HTTPStatus.NOT_FOUND
        if isinstance(error, FileNotFoundError) and is_missing:
            raise
        kind = AccessError if isinstance(error, PermissionError) else StorageError
        reason = remove_queries(summarise_error(cause or error))  # A redirect may be signed.
        raise kind(f"cannot read {url}: {reason}") from error


def _create_filesystem(url: str) -> Any:
    import fsspec

    protocol = get_protocol(url)
    options: dict[str, Any] = {"use_listings_cache": False}
    if _EXTRAS.get(protocol) == "s3":
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONNECTION_COUNT} | configured
    try:
        return fsspec.url_to_fs(url, **options)[0]
    except ImportError as error:
        hint = summarise_error(error)
        if extra := _EXTRAS.get(protocol):
            command = join_command(["pip", "install", f".[{extra}]"])
            hint = f"the extra {extra!r} is not installed; in a clone of coteach, run: {command}"
        raise StorageError(f"cannot read {protocol}:// URLs: {hint}") from error
