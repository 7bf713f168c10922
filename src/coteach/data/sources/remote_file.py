"""A seekable file over range requests, for Parquet, archives and image headers."""

import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from coteach.data.sources.remote import RemoteClient
from coteach.errors import StorageError

BLOCK_SIZE = 2 * 2**20
MAX_READAHEAD_BLOCKS = 8
MAX_SEQUENTIAL_GAP = 2**20  # Downloading this much takes about as long as one more request.
MIN_SEQUENTIAL_READS = 2


class RemoteFile(io.RawIOBase):
    """A random read fetches only its own bytes. Sequential reads prefetch blocks concurrently."""

    def __init__(self, client: RemoteClient, url: str) -> None:
        self._client, self._url = client, url
        self._position = self._last_end = self._sequential_count = 0
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(MAX_READAHEAD_BLOCKS)
        self._size = client.stat_object(url).size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("negative seek position")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, length = self._position, min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        is_sequential = 0 <= start - self._last_end <= MAX_SEQUENTIAL_GAP
        self._sequential_count = self._sequential_count + 1 if is_sequential else 0
        if self._sequential_count > MIN_SEQUENTIAL_READS or start // BLOCK_SIZE in self._blocks:
            content = self._read_block(start // BLOCK_SIZE)[start % BLOCK_SIZE :][:length]
        else:
            content = memoryview(self._fetch_range(start, length))
        buffer[: len(content)] = content
        self._position = self._last_end = start + len(content)
        return len(content)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks = {}
        super().close()

    def _read_block(self, index: int) -> memoryview:
        stop = index + 1 + min(self._sequential_count, MAX_READAHEAD_BLOCKS)
        self._blocks = {
            n: self._blocks.get(n)
            or self._pool.submit(self._fetch_range, n * BLOCK_SIZE, BLOCK_SIZE)
            for n in range(index, min(stop, -(-self._size // BLOCK_SIZE)))
        }
        return memoryview(self._blocks[index].result())

    def _fetch_range(self, start: int, length: int) -> bytes:
        length = min(length, self._size - start)
        if len(content := self._client.read_range(self._url, start, length)) != length:
            raise StorageError(f"cannot read {self._url}: it changed while it was being read")
        return content
