"""Uncompressed tar files. They have no index, so each is scanned once and the result is cached."""

import contextlib
import posixpath
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from coteach import cache
from coteach.data.sources.archives.members import (
    Extent,
    Member,
    check_member_count,
    normalise_member_name,
)
from coteach.data.sources.objects import open_object, stat_object
from coteach.errors import CoteachError, summarise_error
from coteach.files import write_file

CACHE_DIRECTORY = "tar-indexes-1"
HEADER_BYTES = 512
# WebDataset's labels lie between its images. Keeping them spares a request for each.
TEXT_SUFFIXES = (".cls", ".cls2", ".class", ".label", ".json", ".txt")
MAX_KEPT_BYTES = 2**14


def list_members(path: str) -> list[Member]:
    version = stat_object(path).version
    key = cache.compute_digest(path.encode(errors="backslashreplace")).hex()
    index_path = cache.get_cache_root() / CACHE_DIRECTORY / key
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, zlib.error):
        stored_version, members = msgspec.msgpack.decode(
            zlib.decompress(index_path.read_bytes()), type=tuple[str, list[Member]]
        )
        if version and stored_version == version:
            return members
    with open_object(path) as file:
        members = list(_scan_members(file, path))
    with contextlib.suppress(OSError, UnicodeError):  # The cache only saves time.
        write_file(index_path, zlib.compress(msgspec.msgpack.encode((version, members)), 1))
    return members


def extract_content(stored: bytes, extent: Extent) -> bytes | None:
    """None if `stored` is not the expected member."""
    is_expected = zlib.crc32(stored[:HEADER_BYTES]) == extent.checksum
    return stored[HEADER_BYTES:] if is_expected and len(stored) == extent.length else None


def _scan_members(file: BinaryIO, path: str) -> Iterator[Member]:
    import tarfile

    files: dict[str, Member] = {}
    links = []
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for count, entry in enumerate(archive, 1):
                check_member_count(count, path)
                name = normalise_member_name(entry.name, path)
                if entry.issym() or entry.islnk():
                    base = posixpath.dirname(name) if entry.issym() else ""
                    links.append((name, posixpath.normpath(posixpath.join(base, entry.linkname))))
                elif entry.isreg():
                    file.seek(start := entry.offset_data - HEADER_BYTES)
                    checksum = zlib.crc32(file.read(HEADER_BYTES))
                    is_kept = entry.size <= MAX_KEPT_BYTES and name.lower().endswith(TEXT_SUFFIXES)
                    files[name] = Member(
                        name,
                        Extent(start, HEADER_BYTES + entry.size, entry.size, checksum),
                        "it is a sparse file" if entry.issparse() else "",
                        file.read(entry.size) if is_kept else None,
                    )
                    yield files[name]
            # `tarfile` takes a missing or damaged header for the end of the archive.
            file.seek(archive.offset)
            if file.read(HEADER_BYTES) != bytes(HEADER_BYTES):
                raise tarfile.ReadError(f"it is truncated or damaged at byte {archive.offset:,}")
    except CoteachError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise CoteachError(
            f"{path} is not a valid uncompressed tar file: {summarise_error(error)}"
        ) from error
    dangling = Member("", Extent(0, 0, 0, 0), "it links to no file of the archive")
    yield from (files.get(target, dangling)._replace(name=name) for name, target in links)
