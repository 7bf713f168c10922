"""The same operations on a local file and on a remote object. Neither is inside an archive."""

import io
import os
from typing import BinaryIO

from coteach.data.sources.info import FileInfo, stat_local
from coteach.data.sources.remote import RemoteClient
from coteach.data.sources.remote_file import RemoteFile
from coteach.urls import is_url

BUFFER_SIZE = 2**16  # Enough for the header of nearly any image.


class ObjectReader:
    def __init__(self, remote: RemoteClient) -> None:
        self._remote = remote

    def stat_object(self, path: str) -> FileInfo:
        return self._remote.stat_object(path) if is_url(path) else stat_local(path)

    def is_file(self, path: str) -> bool:
        """Return whether `path` is a regular file."""
        try:
            return self._remote.stat_object(path).is_file if is_url(path) else os.path.isfile(path)
        except FileNotFoundError:
            return False

    def open_object(self, path: str) -> BinaryIO:
        if is_url(path):
            return io.BufferedReader(RemoteFile(self._remote, path), BUFFER_SIZE)
        return open(path, "rb")

    def read_range(self, path: str, start: int, length: int) -> bytes:
        """The result is shorter than `length` if the file ends first."""
        if is_url(path):
            return self._remote.read_range(path, start, length)
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length)
