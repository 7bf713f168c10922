"""Paths, atomic writes, and file digests."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coteach.urls import check_local_path

IS_WINDOWS = os.name == "nt"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, flushed to disk, if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def hash_file(path: Path) -> str | None:
    """The SHA-256 of a file, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def expand_path(path: str | os.PathLike[str]) -> Path:
    """A shell leaves the `~` of `--out=~/run` as it is. An unknown user's stays a plain name."""
    check_local_path(os.fspath(path))
    return Path(os.path.expanduser(path))
