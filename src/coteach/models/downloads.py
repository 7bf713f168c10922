"""HTTP downloads that retry, resume and verify a digest, over the Hugging Face client's session.

`hf_hub_download` does not retry a 503 during a transfer, discards a partial file on failure, and
passes `HF_HUB_ETAG_TIMEOUT` unchecked to the socket, where a large value overflows.
"""

import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from coteach.errors import summarise_error
from coteach.models.hub_cache import is_intact
from coteach.progress import logger, show_bar

RETRY_DELAYS = (1, 2, 4, 8, 16)  # seconds, after consecutive failures that transfer nothing
RETRY_STATUS_CODES = {408, 429, 500, 502, 503, 504}
MAX_WAIT_SECONDS = 300  # for a timeout, and for a delay that the server asks for
CONNECTION_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, OfflineModeIsEnabled)


class ByteRange(NamedTuple):
    url: str
    start: int
    end: int  # exclusive
    is_on_hub: bool = True  # The user's token is sent to the hub only.

    @property
    def size(self) -> int:
        return self.end - self.start


def fetch_metadata(repository: str, filename: str, revision: str) -> tuple[str, str, ByteRange]:
    """Return a hub file's commit, ETag and content. As the first request of a download, it fails
    at once if there is no connection."""
    url = huggingface_hub.hf_hub_url(repository, filename, revision=revision)
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_WAIT_SECONDS)
    metadata = _call_with_retries(
        lambda: huggingface_hub.get_hf_file_metadata(url, timeout=timeout), CONNECTION_ERRORS
    )
    commit, etag = metadata.commit_hash or "", metadata.etag or ""
    # Both become file names.
    if not (commit.isalnum() and etag.replace("-", "").isalnum()) or metadata.size is None:
        raise OSError(f"the response for {url} lacks a valid commit, ETag or size")
    url = huggingface_hub.hf_hub_url(repository, filename, revision=commit)
    return commit, etag, ByteRange(url, 0, metadata.size)


def download_url(url: str, path: Path) -> None:
    """Download a file that is not on the hub, and so has no published digest."""

    def fetch_size() -> int:
        response = huggingface_hub.get_session().head(url, timeout=_get_download_timeout())
        hf_raise_for_status(response)
        if "Content-Length" not in response.headers:
            raise OSError(f"the response for {url} lacks a size")
        return int(response.headers["Content-Length"])

    size = _call_with_retries(fetch_size, CONNECTION_ERRORS)
    download_file([ByteRange(url, 0, size, is_on_hub=False)], path, None)


def download_file(
    sources: Sequence[ByteRange], path: Path, sha256: str | None, prefix: bytes = b""
) -> None:
    """Write `prefix` and then `sources` to `path`, unless another process has just done so.
    An interrupted download leaves NAME.incomplete, from which the next call resumes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    url, size = sources[0].url, sum(source.size for source in sources)
    partial_path = path.with_name(f"{path.name}.incomplete")
    with filelock.FileLock(path.with_name(f"{path.name}.lock")):
        if is_intact(path, sha256):
            return
        if size >= 10**6:
            logger.info(f"Downloading {size / 1e6:.0f} MB of {url} (once).")
        for _ in range(2):  # The second attempt starts from an empty file.
            with partial_path.open("ab") as file:
                file.write(prefix[file.tell() :])
                skip_bytes = file.tell() - len(prefix)
                with show_bar("Downloading bytes", size - skip_bytes) as advance:
                    for source in sources:
                        _copy_range(source._replace(start=source.start + skip_bytes), file, advance)
                        skip_bytes = max(skip_bytes - source.size, 0)
                file.flush()
                os.fsync(file.fileno())
            if is_intact(partial_path, sha256):
                partial_path.replace(path)
                return
            partial_path.unlink()
    raise OSError(f"the download of {url} does not have the SHA-256 {sha256}")


def read_range(source: ByteRange) -> bytes:
    _copy_range(source, buffer := io.BytesIO(), lambda _: None)
    return buffer.getvalue()


def describe_failure(error: Exception, alternative: str = "") -> str:
    """The cause of a failed download, with a remedy where there is one. `alternative` is a
    remedy that needs no network."""
    if isinstance(error, HfHubHTTPError):
        response = error.response
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        cause = f"{status} for {response.url.copy_with(query=None)}"
        if response.status_code in {401, 403}:
            return f"{cause}; check the name, and set HF_TOKEN if the model is private or gated"
        return cause
    if isinstance(error, CONNECTION_ERRORS):
        is_offline = isinstance(error, OfflineModeIsEnabled)
        cause = "HF_HUB_OFFLINE is set" if is_offline else summarise_error(error)
        remedy = "connect to the network once"
        return f"{cause}; {remedy}, or {alternative}" if alternative else f"{cause}; {remedy}"
    return str(error) if isinstance(error, OSError) else summarise_error(error)


def _copy_range(source: ByteRange, file: BinaryIO, advance: Callable[[int], None]) -> None:
    offset = source.start

    def copy_response() -> None:
        """A response that breaks off after some bytes is progress, so it resets the retries."""
        nonlocal offset
        start = offset
        try:
            for chunk in _stream_range(source._replace(start=start)):
                advance(file.write(chunk))
                offset += len(chunk)
        except httpx.TransportError:
            if offset == start:
                raise

    while offset < source.end:
        _call_with_retries(copy_response)


def _stream_range(source: ByteRange) -> Iterator[bytes]:
    url, start, end, is_on_hub = source
    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    if is_on_hub:
        headers |= build_hf_headers()
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_get_download_timeout()
    ) as response:
        hf_raise_for_status(response)
        offset = start if response.status_code == 206 else 0  # A server may ignore the range.
        for chunk in response.iter_bytes():
            yield chunk[max(start - offset, 0) : end - offset]
            if (offset := offset + len(chunk)) >= end:
                return
    raise httpx.ReadError(f"the response for {url} ended at byte {offset} of {end}")


def _get_download_timeout() -> float:
    return min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_WAIT_SECONDS)


def _call_with_retries[T](
    send_request: Callable[[], T], fatal_errors: tuple[type[Exception], ...] = ()
) -> T:
    for delay in RETRY_DELAYS:
        try:
            return send_request()
        except (HfHubHTTPError, httpx.TransportError) as error:
            if isinstance(error, fatal_errors):
                raise
            if isinstance(error, HfHubHTTPError):
                if error.response.status_code not in RETRY_STATUS_CODES:
                    raise
                delay = max(delay, _get_requested_delay(error.response))
            logger.info(f"Retrying the download in {delay} s ({summarise_error(error)}).")
            time.sleep(delay)
    return send_request()


def _get_requested_delay(response: httpx.Response) -> int:
    limit, text = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds, MAX_WAIT_SECONDS)
    return min(int(text), MAX_WAIT_SECONDS) if text.isdecimal() else 0
