"""File metadata that is common to local disks, object stores and archives."""

import os
import stat
import time
from typing import NamedTuple


class FileInfo(NamedTuple):
    size: int = 0
    version: str = ""  # changes with the content; empty if nothing reliable does
    is_file: bool = True
    is_directory: bool = False


DIRECTORY = FileInfo(is_file=False, is_directory=True)


def stat_local(path: str) -> FileInfo:
    status = os.stat(path)
    # A write within the clock's resolution of this one would leave the same timestamps.
    resolution = 2 if status.st_ctime_ns % 10**9 == 0 else 0.02
    is_recent = abs(time.time() - status.st_ctime) < resolution
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return FileInfo(
        status.st_size,
        "" if is_recent else version,
        stat.S_ISREG(status.st_mode),
        stat.S_ISDIR(status.st_mode),
    )
