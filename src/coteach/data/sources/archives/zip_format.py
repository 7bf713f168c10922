"""Zip files. `zipfile` lists them, but it reads members through one shared file position, and only
with the whole index in memory; so members are decompressed here, from their extents."""

import itertools
import struct
import zlib

from coteach.config import limits
from coteach.data.sources.archives.members import (
    Extent,
    Member,
    check_member_count,
    normalise_member_name,
)
from coteach.data.sources.archives.names import decode_names
from coteach.data.sources.objects import ObjectReader
from coteach.errors import CoteachError, StorageError, summarise_error

STORED, DEFLATED = 0, 8
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800
_LOCAL_HEADER = struct.Struct("<8xH16xHH")  # the method, and the lengths of the name and the extra
_MAX_HEADER_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF


def list_members(objects: ObjectReader, path: str, encoding: str) -> list[Member]:
    import zipfile

    try:
        with objects.open_object(path) as file, zipfile.ZipFile(file) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
            offsets = [*(entry.header_offset for entry in entries), archive.start_dir]
    except StorageError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise CoteachError(f"{path} is not a valid zip file: {summarise_error(error)}") from error
    check_member_count(len(entries), path)
    # `zipfile` decodes a name as cp437, unless a flag or an extra field gives it in UTF-8.
    raw_names = {
        entry: entry.orig_filename.partition("\0")[0].encode("cp437")
        for entry in entries
        if not entry.flag_bits & UTF8_FLAG
        and entry.filename == zipfile.ZipInfo(entry.orig_filename).filename
    }
    names, members = decode_names(raw_names.values(), encoding, "cp437", path), []
    for entry, (start, end) in zip(entries, itertools.pairwise(offsets), strict=True):
        name = names[raw_names[entry]] if entry in raw_names else entry.filename
        size, problem = entry.file_size, ""
        if entry.flag_bits & ENCRYPTED_FLAG:
            problem = "it is encrypted"
        elif entry.compress_type not in (STORED, DEFLATED):
            problem = f"zip compression method {entry.compress_type} is not supported"
        elif start < 0 or start + entry.compress_size > end:
            problem = "it overlaps another file of the archive"
        elif size > max(limits.MAX_EXPANSION * entry.compress_size, limits.MAX_EXEMPT_BYTES):
            problem = f"it expands over the limit of {limits.MAX_EXPANSION} times"
        # Deflate adds under 0.1% to incompressible data, so no valid member is longer.
        length = min(end - start, _MAX_HEADER_BYTES + min(entry.compress_size, 2 * size + 64))
        if not name.endswith(("/", "\\")):
            extent = Extent(start, length, size, entry.CRC)
            members.append(Member(normalise_member_name(name, path), extent, problem))
    return members


def extract_content(stored: bytes, extent: Extent) -> bytes | None:
    """Decompress at most the declared size. Return None if `stored` is not the expected member."""
    try:
        method, name_length, extra_length = _LOCAL_HEADER.unpack_from(stored)
        data = memoryview(stored)[_LOCAL_HEADER.size + name_length + extra_length :]
        if method == DEFLATED and extent.size:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, extent.size)
        else:
            content = bytes(data[: extent.size])
    except (struct.error, zlib.error):
        return None
    return content if zlib.crc32(content) == extent.checksum else None
