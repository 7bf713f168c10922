"""Objects behind a URL, through fsspec.

A missing object raises FileNotFoundError. Any other failure raises StorageError, which stops the
command: an outage must not be recorded as unreadable images.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from time import sleep
from typing import Any

from coteach.data.sources.info import DIRECTORY, FileInfo
from coteach.data.sources.rate_limits import compute_retry_delay, find_response
from coteach.errors import AccessError, StorageError, summarise_error
from coteach.parallel import map_ordered
from coteach.progress import logger
from coteach.shell import join_command
from coteach.urls import get_protocol, is_url, remove_queries

CONNECTION_COUNT = 32
MIN_OBJECTS_FOR_LISTING = 64  # Fewer objects of one directory are queried individually.
MAX_RETRIES = 6
MAX_RETRY_DELAY = 900  # in seconds

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "http"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "LastModified", "mtime", "last_modified")


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`, with a thread for each connection."""
    return map_ordered(function, items, 2 * CONNECTION_COUNT, CONNECTION_COUNT)


class RemoteClient:
    """Sends requests, and caches the metadata in their responses. It is thread-safe."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, FileInfo]] = {}  # by the directory's URL, then by name
        self._infos: dict[str, FileInfo | None] = {}  # of objects that were queried individually
        self._filesystems: dict[tuple[int, str], Any] = {}  # by process id: none survives a fork
        self._lock = threading.Lock()

    def stat_object(self, url: str) -> FileInfo:
        directory, _, name = url.rpartition("/")
        if self._listings.get(url):
            return DIRECTORY
        listing = self._listings.get(directory)
        info = self._query_object(url) if listing is None else listing.get(name)
        if info is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        return info

    def list_directory(self, url: str) -> dict[str, FileInfo]:
        """The result is empty for a missing directory. An HTTP server has no directories."""

        def request_listing(filesystem: Any, path: str) -> dict[str, FileInfo]:
            children: dict[str, FileInfo] = {}
            for details in filesystem.ls(path, detail=True):
                parent, _, name = details["name"].removesuffix("/").rpartition("/")
                # Consoles create an empty object under a directory's own name.
                is_child = parent.strip("/") == path.strip("/") and name not in ("", ".", "..")
                if is_child and children.get(name) is not DIRECTORY:
                    children[name] = _parse_details(details, url)
            return children

        if get_protocol(url).startswith("http"):
            return {}
        if url not in self._listings:
            try:
                self._listings[url] = self._send_request(url, request_listing)
            except FileNotFoundError:
                self._listings[url] = {}
        return self._listings[url]

    def prefetch_listings(self, paths: Iterable[str]) -> None:
        """List these directories concurrently. Local paths are ignored."""
        if urls := [path for path in paths if is_url(path) and path not in self._listings]:
            list(map_concurrently(self.list_directory, urls))

    def prefetch_infos(self, paths: Iterable[str]) -> None:
        """Cache the results of `stat_object` for these paths. Local paths are ignored."""
        by_directory = defaultdict(set)
        for url in filter(is_url, paths):
            by_directory[url.rpartition("/")[0]].add(url)
        with contextlib.suppress(AccessError):  # Reading may be permitted where listing is not.
            self.prefetch_listings(
                d for d, urls in by_directory.items() if len(urls) >= MIN_OBJECTS_FOR_LISTING
            )
        unlisted = [u for d, urls in by_directory.items() if d not in self._listings for u in urls]
        if unlisted:
            list(map_concurrently(self._query_object, unlisted))

    def read_range(self, url: str, start: int, length: int) -> bytes:
        """The result is shorter than `length` if the object ends first."""
        size = self.stat_object(url).size
        if not length or start >= size:  # Such a range is an error in HTTP.
            return b""
        # The Hub's client opens a buffered file, which would query the size and read 5 MiB ahead.
        options = {"cache_type": "none", "size": size} if get_protocol(url) == "hf" else {}
        content: bytes = self._send_request(
            url,
            lambda client, path: client.cat_file(path, start=start, end=start + length, **options),
        )
        if len(content) > length:
            raise StorageError(f"cannot read {url}: the server does not support range requests")
        return content

    def _query_object(self, url: str) -> FileInfo | None:
        if url not in self._infos:
            try:
                details = self._send_request(url, lambda filesystem, path: filesystem.info(path))
                self._infos[url] = _parse_details(details, url)
            except FileNotFoundError:
                self._infos[url] = None
        return self._infos[url]

    def _send_request[Result](self, url: str, request: Callable[[Any, str], Result]) -> Result:
        """Call `request` with the filesystem and its path for `url`, within any rate limit."""
        attempts = itertools.count()
        while True:
            try:
                filesystem = self._get_filesystem(url)
                return request(filesystem, filesystem._strip_protocol(url))
            except StorageError:
                raise
            except Exception as error:  # The clients' errors share no base class.
                response, attempt = find_response(error), next(attempts)
                delay = compute_retry_delay(response, attempt) if response else None
                if delay is None or delay > MAX_RETRY_DELAY or attempt == MAX_RETRIES:
                    raise _translate_error(error, url) from error
            logger.info(f"The server limits requests; retrying {url} in {delay:.0f} s.")
            sleep(delay)

    def _get_filesystem(self, url: str) -> Any:
        key = os.getpid(), "/".join(url.split("/", 3)[:3])
        with self._lock:
            if key not in self._filesystems:
                self._filesystems[key] = _create_filesystem(url)
                self._filesystems[key].invalidate_cache()  # fsspec reuses its instances.
            return self._filesystems[key]


def _translate_error(error: Exception, url: str) -> Exception:
    protocol, response = get_protocol(url), find_response(error)
    status = response.status if response else None
    if protocol == "hf":
        from huggingface_hub.errors import RepositoryNotFoundError

        # The Hub gives one response for a private repository and for a missing one.
        is_refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if is_refused or isinstance(error.__cause__, RepositoryNotFoundError):
            return AccessError(
                f"cannot read {url}: the repository is private or gated, or its name is wrong; "
                "set HF_TOKEN to a token that can read it, or run: hf auth login"
            )
    # fsspec's HTTP client reports every failure as a missing file.
    cause = error.__cause__ if protocol.startswith("http") else None
    if isinstance(error, FileNotFoundError) and (cause is None or status == HTTPStatus.NOT_FOUND):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    kind = AccessError if isinstance(error, PermissionError) else StorageError
    reason = remove_queries(summarise_error(cause or error))  # A redirect may be signed.
    return kind(f"cannot read {url}: {reason}")


def _parse_details(details: dict[str, Any], url: str) -> FileInfo:
    if details["type"] == "directory":
        return DIRECTORY
    if (size := details.get("size")) is None:
        raise StorageError(f"cannot read {url}: the server does not report its size")
    version = next(filter(None, map(details.get, _VERSION_KEYS)), None)
    return FileInfo(size, f"{size} {version}" if version else "")


def _create_filesystem(url: str) -> Any:
    import fsspec

    protocol = get_protocol(url)
    options: dict[str, Any] = {"use_listings_cache": False}
    if _EXTRAS.get(protocol) == "s3":
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONNECTION_COUNT} | configured
    elif _EXTRAS.get(protocol) == "http":
        options["retry_statuses"] = ()  # They would multiply the retries of `_send_request`.
    try:
        return fsspec.url_to_fs(url, **options)[0]
    except ImportError as error:
        hint = summarise_error(error)
        if extra := _EXTRAS.get(protocol):
            command = join_command(["pip", "install", f".[{extra}]"])
            hint = f"the extra '{extra}' is not installed; in a clone of coteach, run: {command}"
        raise StorageError(f"cannot read {protocol}:// URLs: {hint}") from error
