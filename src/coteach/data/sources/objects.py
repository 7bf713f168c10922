"""The same operations on a local file and on a remote object. Neither is inside an archive."""

import io
import os
from typing import BinaryIO

from coteach.data.sources import remote
from coteach.data.sources.info import FileInfo, stat_local
from coteach.data.sources.remote_file import RemoteFile
from coteach.urls import is_url

BUFFER_SIZE = 2**16  # Enough for the header of nearly any image.


def stat_object(path: str) -> FileInfo:
    return remote.stat_object(path) if is_url(path) else stat_local(path)


def is_object(path: str) -> bool:
    """Whether `path` is a regular file."""
    try:
        return remote.stat_object(path).is_file if is_url(path) else os.path.isfile(path)
    except FileNotFoundError:
        return False


def open_object(path: str) -> BinaryIO:
    if is_url(path):
        return io.BufferedReader(RemoteFile(path, remote.stat_object(path).size), BUFFER_SIZE)
    return open(path, "rb")


def read_range(path: str, start: int, length: int) -> bytes:
    """Shorter than `length` if the file ends first."""
    if is_url(path):
        # A range that starts past the end is an error in HTTP.
        is_inside = length and start < remote.stat_object(path).size
        return remote.read_range(path, start, length) if is_inside else b""
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)
