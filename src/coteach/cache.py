"""The cache: immutable files, named by the digest of their content.

Runs can share it, and a file that no longer matches its name is deleted.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from coteach.files import expand_path, write_file
from coteach.progress import logger

KEY_BYTES = 16

Artifact = tuple[dict[str, str], bytes]  # metadata, and an ONNX graph


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def get_cache_root() -> Path:
    """Where to write: the cache, or a temporary directory if that is read-only."""
    return _ensure_writable(_get_configured_root())


def list_cache_roots() -> list[Path]:
    """Where to read."""
    return list(dict.fromkeys([_get_configured_root(), get_cache_root()]))


def _get_configured_root() -> Path:
    directory = os.environ.get("COTEACH_CACHE") or platformdirs.user_cache_dir("coteach")
    return expand_path(directory).absolute()


@functools.cache
def _ensure_writable(directory: Path) -> Path:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path in (directory, *directory.glob("*/"), *directory.glob("*/*/")):
            tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        _warn_unwritable(directory, error.strerror)
        directory = Path(tempfile.mkdtemp(prefix="coteach-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


@contextlib.contextmanager
def tolerate_write_errors() -> Iterator[None]:
    """Turns a failed write to the cache into a warning, so that a full cache stops no run."""
    try:
        yield
    except OSError as error:
        _warn_unwritable(get_cache_root(), error.strerror)


@functools.cache  # once for each cache
def _warn_unwritable(directory: Path, reason: str | None) -> None:
    logger.warning(
        f"Cannot write to {directory} ({reason}), so new features are not kept; set COTEACH_CACHE."
    )


def store_content(directory: Path, suffix: str, content: bytes) -> Path:
    path = directory / f"{compute_digest(content).hex()}{suffix}"
    write_file(path, content)
    return path


def read_verified(path: Path) -> bytes | None:
    """The content of a stored file, or None if it is missing or corrupt."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if compute_digest(content).hex() == path.stem:
            return content
        path.unlink()
    return None


def find_graph(key: object) -> Artifact | None:
    for root in list_cache_roots():
        index_path = _get_index_path(root, key)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            metadata = json.loads(index_path.read_bytes())
            if graph := read_verified(index_path.with_name(metadata["graph"])):
                return metadata, graph
    return None


def get_or_build_graph(key: object, build: Callable[[], Artifact]) -> Artifact:
    if artifact := find_graph(key):
        return artifact
    index_path = _get_index_path(get_cache_root(), key)
    with contextlib.ExitStack() as stack:
        with tolerate_write_errors():
            index_path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(index_path.with_suffix(".lock")))
        if artifact := find_graph(key):  # Another process has just built it.
            return artifact
        metadata, graph = build()
        with tolerate_write_errors():
            graph_path = store_content(index_path.parent, ".onnx", graph)
            write_file(index_path, json.dumps(metadata | {"graph": graph_path.name}))
    return metadata, graph


def _get_index_path(root: Path, key: object) -> Path:
    return root / "backbones" / f"{compute_digest(json.dumps(key).encode()).hex()}.json"
