"""Uncompressed tar files. They have no index, so each is scanned once and the result is cached."""

import contextlib
import posixpath
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from coteach import cache
from coteach.data.sources.archives.members import (
    Extent,
    Member,
    check_member_count,
    normalise_member_name,
)
from coteach.data.sources.archives.names import decode_names
from coteach.data.sources.objects import ObjectReader
from coteach.errors import CoteachError, summarise_error
from coteach.files import write_file

CACHE_DIRECTORY = "tar-indexes-1"
HEADER_BYTES = 512
# WebDataset's labels lie between its images. Caching them saves a request for each.
TEXT_SUFFIXES = (".cls", ".cls2", ".class", ".label", ".json", ".txt")
MAX_KEPT_BYTES = 2**14


class Link(NamedTuple):
    name: str
    target: str
    is_symbolic: bool


def list_members(objects: ObjectReader, path: str, encoding: str) -> list[Member]:
    version = objects.stat_object(path).version
    key = cache.compute_digest(f"{encoding} {path}".encode(errors="backslashreplace")).hex()
    index_path = cache.get_cache_root() / CACHE_DIRECTORY / key
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, zlib.error):
        stored_version, members = msgspec.msgpack.decode(
            zlib.decompress(index_path.read_bytes()), type=tuple[str, list[Member]]
        )
        if version and stored_version == version:
            return members
    with objects.open_object(path) as file:
        members = _resolve_names(list(_scan_members(file, path)), encoding, path)
    with contextlib.suppress(OSError, UnicodeError):  # The cache only saves time.
        write_file(index_path, zlib.compress(msgspec.msgpack.encode((version, members)), 1))
    return members


def extract_content(stored: bytes, extent: Extent) -> bytes | None:
    """Return None if `stored` is not the expected member."""
    is_expected = zlib.crc32(stored[:HEADER_BYTES]) == extent.checksum
    return stored[HEADER_BYTES:] if is_expected and len(stored) == extent.length else None


def _scan_members(file: BinaryIO, path: str) -> Iterator[Member | Link]:
    """Yield files and links, with their names as stored."""
    import tarfile

    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for count, entry in enumerate(archive, 1):
                check_member_count(count, path)
                if entry.issym() or entry.islnk():
                    yield Link(entry.name, entry.linkname, entry.issym())
                elif entry.isreg():
                    file.seek(start := entry.offset_data - HEADER_BYTES)
                    checksum = zlib.crc32(file.read(HEADER_BYTES))
                    is_text = entry.name.lower().endswith(TEXT_SUFFIXES)
                    yield Member(
                        entry.name,
                        Extent(start, HEADER_BYTES + entry.size, entry.size, checksum),
                        "it is a sparse file" if entry.issparse() else "",
                        file.read(entry.size) if is_text and entry.size <= MAX_KEPT_BYTES else None,
                    )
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


def _resolve_names(entries: list[Member | Link], encoding: str, path: str) -> list[Member]:
    """Decode and normalise the names, and replace each link with its target."""
    links = [entry for entry in entries if isinstance(entry, Link)]
    stored_names = [*(entry.name for entry in entries), *(link.target for link in links)]
    raw_names = {name: name.encode(errors="surrogateescape") for name in stored_names}
    decoded = decode_names(raw_names.values(), encoding, "utf-8", path)
    members = [
        entry._replace(name=normalise_member_name(decoded[raw_names[entry.name]], path))
        for entry in entries
        if isinstance(entry, Member)
    ]
    files = {member.name: member for member in members}
    dangling = Member("", Extent(0, 0, 0, 0), "it links to no file of the archive")
    for link in links:
        name = normalise_member_name(decoded[raw_names[link.name]], path)
        base = posixpath.dirname(name) if link.is_symbolic else ""
        target = posixpath.normpath(posixpath.join(base, decoded[raw_names[link.target]]))
        members.append(files.get(target, dangling)._replace(name=name))
    return members
