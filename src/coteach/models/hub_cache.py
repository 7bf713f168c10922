"""Files in Hugging Face's cache, which timm shares. Nothing here sends a request.

A repository's directory holds `blobs/ETAG`, links to them at `snapshots/COMMIT/FILENAME`, and each
branch's commit in `refs/BRANCH`. The ETag of a weights file is its SHA-256.
"""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

from huggingface_hub import constants

from coteach import cache
from coteach.files import hash_file, write_atomically, write_file


def get_repository_directory(repository: str) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    return root / "--".join(["models", *repository.split("/")])


def find_file(repository: str, filename: str, revision: str) -> Path | None:
    """The cached file at a branch or commit, or None if it is missing or damaged."""
    directory = get_repository_directory(repository)
    if (reference := directory / "refs" / revision).is_file():
        revision = reference.read_text(errors="replace").strip()
    path = directory / "snapshots" / revision / filename
    if not path.is_file():
        return None
    etag = path.readlink().name if path.is_symlink() else ""
    return path if is_intact(path, parse_sha256(etag)) else None


def find_file_by_digest(repository: str, filename: str, sha256: str) -> Path | None:
    """The cached file with this content, at any commit."""
    paths = get_repository_directory(repository).glob(f"snapshots/*/{filename}")
    return next((path for path in sorted(paths) if is_intact(path, sha256)), None)


def link_blob(blob_path: Path, filename: str, commit: str, revision: str) -> Path:
    """Publish a downloaded blob as `filename` at `commit`, to which `revision` then refers."""
    directory = blob_path.parent.parent
    path = directory / "snapshots" / commit / filename
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        link_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
        link_path.symlink_to(os.path.relpath(blob_path, path.parent))
        link_path.replace(path)
    except OSError:  # Windows permits symbolic links in developer mode only.
        with write_atomically(path) as temporary_path:
            shutil.copyfile(blob_path, temporary_path)
    if revision != commit:
        write_file(directory / "refs" / revision, commit)
    return path


def parse_sha256(etag: str) -> str | None:
    return etag if re.fullmatch("[0-9a-f]{64}", etag) else None


def is_intact(path: Path, sha256: str | None) -> bool:
    """Whether `path` exists, with the digest `sha256` if that is given. A match is recorded under
    the file's inode, size and modification time, so an unchanged file is hashed only once."""
    if sha256 is None or not path.is_file():
        return path.is_file()
    status = path.stat()
    marker_name = f"{sha256}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
    if any((root / "verified" / marker_name).exists() for root in cache.list_cache_roots()):
        return True
    if hash_file(path) != sha256:
        return False
    with contextlib.suppress(OSError):  # Without the marker, the next call hashes it again.
        write_file(cache.get_cache_root() / "verified" / marker_name, b"")
    return True
