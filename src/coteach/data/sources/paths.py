"""Paths of data, which may be a URL or lead into an archive."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from coteach.data.sources import filesystem
from coteach.files import expand_path
from coteach.urls import check_no_credentials, is_url

# What `..` cannot remove: a Hugging Face repository, a bucket, a host, or a UNC prefix.
_ANCHOR = re.compile(r"hf://(?:datasets/|spaces/|buckets/)?[^/]+/[^/]+|[^/]+://[^/]*|//")


@dataclass(frozen=True)
class VirtualPath:
    """The read-only part of `Path` that the readers use. It is deliberately not `os.PathLike`."""

    text: str  # absolute and normalised, with forward slashes

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str | PurePosixPath) -> "DataPath":
        return join_path(self, str(name))

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "DataPath":
        return self / ".."

    @property
    def parents(self) -> list["DataPath"]:
        return [] if (parent := self.parent) == self else [parent, *parent.parents]

    def absolute(self) -> "VirtualPath":
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return filesystem.is_file(self.text)

    def is_dir(self) -> bool:
        try:
            return filesystem.stat_path(self.text).is_directory
        except OSError:
            return False

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return filesystem.open_file(self.text)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read(filesystem.stat_path(self.text).size)

    def walk(
        self, follow_symlinks: bool = False
    ) -> Iterator[tuple["DataPath", list[str], list[str]]]:
        children = sorted(filesystem.list_directory(self.text).items())
        directories = [name for name, is_directory in children if is_directory]
        yield self, directories, [name for name, is_directory in children if not is_directory]
        filesystem.prefetch_directories(f"{self}/{name}" for name in directories)
        for name in directories:
            yield from VirtualPath(f"{self}/{name}").walk()

    def glob(self, pattern: str) -> Iterator["DataPath"]:
        """Yield the matching files. `**` may only start the pattern."""
        is_recursive, pattern = pattern.startswith("**/"), pattern.removeprefix("**/")
        for directory, subdirectories, names in self.walk():
            relative = PurePosixPath(get_relative_name(directory, self))
            is_deep_enough = len(relative.parts) >= pattern.count("/")
            if is_deep_enough:
                yield from (directory / name for name in names if (relative / name).match(pattern))
            if is_deep_enough and not is_recursive:
                subdirectories.clear()


DataPath = Path | VirtualPath


def parse_path(path: str | os.PathLike[str]) -> DataPath:
    """Parse a path or a URL that the user gave."""
    text = os.fspath(path)
    check_no_credentials(text)
    if is_url(text):
        return VirtualPath(normalise_path(text))
    local = expand_path(text)
    return (
        VirtualPath(name) if filesystem.split_archive_path(name := _make_absolute(local)) else local
    )


def join_path(directory: DataPath, name: str) -> DataPath:
    """Unlike `Path.joinpath`, this can lead into an archive."""
    if isinstance(directory, Path):
        path = directory / name
        return (
            VirtualPath(_make_absolute(path)) if filesystem.split_archive_path(str(path)) else path
        )
    text = normalise_path(f"{directory}/{name}")
    if filesystem.is_virtual(text):
        return VirtualPath(text)
    return Path(text if "/" in text else f"{text}/")  # `C:` alone would be a relative path.


def normalise_path(path: str) -> str:
    """Remove `.`, `..` and repeated slashes."""
    match = _ANCHOR.match(path)
    anchor = match[0] if match else ""
    rest = posixpath.normpath(re.sub("^/+", "/", path[len(anchor) :]))
    return anchor if anchor and rest in ("/", ".") else anchor + rest


def get_relative_name(path: DataPath | str, root: DataPath) -> str:
    """The result has forward slashes, and starts with `..` if `path` is outside `root`."""
    if is_url(str(path)) != is_url(str(root)):
        return str(path)
    if is_url(str(path)):
        return posixpath.relpath(f"/{path}", f"/{root}")
    return Path(os.path.relpath(str(path), str(root))).as_posix()


def split_components(path: DataPath) -> list[str]:
    """Return the components, which are also the key by which `Path` sorts."""
    return str(path).replace(os.sep, "/").split("/")


def is_inside(path: DataPath, root: DataPath) -> bool:
    return path == root or root in path.parents


def _make_absolute(path: Path) -> str:
    return Path(os.path.abspath(path)).as_posix()
