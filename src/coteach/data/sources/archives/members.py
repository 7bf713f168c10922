"""The types and limits that zip and tar files share."""

from typing import NamedTuple, Self

from coteach.config import limits
from coteach.errors import CoteachError


class Extent(NamedTuple):
    """The location and checksum of a member, with which it is read without the archive's index."""

    offset: int  # of its header
    length: int  # of its header and its stored data
    size: int  # once decompressed
    checksum: int  # CRC-32: of a zip member's content, or of a tar member's header

    def format(self) -> str:
        return ",".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split(",")))


class Member(NamedTuple):
    name: str
    extent: Extent
    problem: str = ""  # why it cannot be read
    content: bytes | None = None  # of a small text file in a tar file, kept from the scan


def normalise_member_name(name: str, archive: str) -> str:
    """Return a relative path that cannot lead outside the archive."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if len(parts) > limits.MAX_DIRECTORY_DEPTH + 1:
        raise CoteachError(
            f"{archive} is over the limit of {limits.MAX_DIRECTORY_DEPTH} directories deep"
        )
    return "/".join(parts)


def check_member_count(count: int, archive: str) -> None:
    if count > limits.MAX_ARCHIVE_MEMBERS:
        raise CoteachError(f"{archive} is over the limit of {limits.MAX_ARCHIVE_MEMBERS:,} files")
