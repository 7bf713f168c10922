"""The images and tables under a directory. An image that is not used is listed with the reason."""

import itertools
import os
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from coteach.config import limits
from coteach.data.images import EXTENSIONS, OTHER_EXTENSIONS, check_header
from coteach.data.listing import check_row_count
from coteach.data.masks import MASK, find_masks, is_mask_directory
from coteach.data.sources import Source, archives, filesystem, stat_file
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, is_inside, join_path
from coteach.data.splits import find_split
from coteach.data.tables import SUFFIXES
from coteach.errors import CoteachError, UnreadableImageError, quote_name
from coteach.urls import is_url

HIDDEN = "hidden"
EXTRA_IMAGE = "another image of its sample is used"

_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", ".ds_store"),
    *(".ipynb_checkpoints", ".git", ".svn", ".dvc", ".venv", ".thumbnails", ".appledouble"),
}
_KNOWN_SUFFIXES = {*SUFFIXES, *EXTENSIONS, *OTHER_EXTENSIONS, *archives.SUFFIXES}
_DATA_SUFFIXES = {".json", ".xml", ".cls", ".yaml", ".md", ".npy", ".npz", ".pt", ".mp4", ".gz"}
_ANNOTATION_SUFFIXES = {".json", ".xml", ".yaml", ".yml", ".names"}
_HIDDEN_NAME = re.compile(r"\.(?!\d)")  # `.22` is a name.


@dataclass
class Tree:
    """Paths are sorted, relative to the root, and have forward slashes."""

    images: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # for some of `images`
    tables: list[str] = field(default_factory=list)
    archives: list[str] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)  # files that may define boxes

    def list_usable_images(self) -> list[str]:
        return [name for name in self.images if name not in self.problems]

    def has_nested_images(self) -> bool:
        return any("/" in name for name in self.images if name not in self.problems)


class VirtualEntry(NamedTuple):
    """The counterpart of `os.DirEntry` for an archive or an object store."""

    name: str
    path: str
    is_directory: bool

    def is_dir(self) -> bool:
        return self.is_directory

    def is_symlink(self) -> bool:
        return False


type Entry = os.DirEntry[str] | VirtualEntry


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is metadata of an operating system or a tool."""
    return (
        name.startswith(("._", ".Trash"))
        or name.lower() in _IGNORED_NAMES
        or name.endswith(".cache")
    )


def is_hidden_name(name: str) -> bool:
    return is_ignored_name(name) or bool(_HIDDEN_NAME.match(name))


def list_entries(directory: str | DataPath) -> list[Entry]:
    entries: list[Entry]
    try:
        if filesystem.is_virtual(path := str(directory)):
            children = filesystem.list_directory(path).items()
            entries = [VirtualEntry(name, f"{path}/{name}", is_dir) for name, is_dir in children]
        else:
            entries = list(os.scandir(path))
        return sorted((e for e in entries if not is_ignored_name(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise CoteachError(f"cannot read the directory {directory}: {error.strerror}") from error


def walk_directory(root: DataPath) -> Tree:
    tree, pending = Tree(), deque([(str(root.resolve()), "")])
    first_names: dict[str, str] = {}  # by real path
    while pending:
        directory, prefix = pending.popleft()
        first = first_names.setdefault(directory, prefix)
        # Two splits that link to one directory are both read, and are then reported as leaks.
        if first != prefix and not (
            find_split(prefix.split("/")[0]) and first.split("/")[0] != prefix.split("/")[0]
        ):
            tree.problems[prefix[:-1]] = f"links to the same directory as {quote_name(first[:-1])}"
            continue
        if prefix.count("/") > limits.MAX_DIRECTORY_DEPTH:
            raise CoteachError(
                f"{root} is over the limit of {limits.MAX_DIRECTORY_DEPTH} directories deep"
            )
        files, entries = [], list_entries(directory)
        if is_url(directory):
            filesystem.prefetch_directories(entry.path for entry in entries if entry.is_dir())
        for entry in entries:
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft((entry.path, f"{prefix}{entry.name}/"))
                else:
                    files.append(entry)
            elif not os.path.exists(entry.path):
                tree.problems[prefix + entry.name] = "dangling link"
            elif not entry.is_dir():
                files.append(entry)
            elif not _is_loop(target := os.path.realpath(entry.path), directory, root):
                # Deferred, so that a directory is found under its own name if it can be.
                pending.append((target, f"{prefix}{entry.name}/"))
        _add_files(tree, directory, prefix, files)
        check_row_count(len(tree.images), root)
    tree.images, tree.tables = sorted({*tree.images, *tree.problems}), sorted(tree.tables)
    tree.archives.sort()
    tree.annotations.sort()
    return tree


def add_archive_contents(root: DataPath, tree: Tree) -> Tree:
    """Return the tree with each of its archives entered as a directory."""
    merged = Tree(list(tree.images), dict(tree.problems), list(tree.tables))
    annotations = list(tree.annotations)
    for archive in tree.archives:
        inner = walk_directory(join_path(root, archive))
        merged.images += [f"{archive}/{name}" for name in inner.images]
        merged.problems |= {f"{archive}/{name}": reason for name, reason in inner.problems.items()}
        merged.tables += [f"{archive}/{name}" for name in inner.tables]
        annotations += [f"{archive}/{name}" for name in inner.annotations]
        check_row_count(len(merged.images), root)
    return Tree(
        sorted(merged.images),
        merged.problems,
        sorted(merged.tables),
        tree.archives,
        sorted(annotations),
    )


def _is_loop(target: str, directory: str, root: DataPath) -> bool:
    return Path(directory).is_relative_to(target) or is_inside(root.resolve(), Path(target))


def _add_files(tree: Tree, directory: str, prefix: str, files: list[Entry]) -> None:
    is_hidden = any(map(_HIDDEN_NAME.match, prefix.split("/")))
    by_target: dict[str, str] = {}  # A link to an image of the same directory is that image.
    suffixes = {entry.name: os.path.splitext(entry.name)[1].lower() for entry in files}
    # Opening an object, or decompressing a member, costs far more than opening a local file.
    known = (
        _KNOWN_SUFFIXES | _DATA_SUFFIXES if filesystem.is_virtual(directory) else _KNOWN_SUFFIXES
    )
    unknown = [entry.path for entry in files if suffixes[entry.name] not in known]
    has_header = map_requests(_has_image_header, unknown, is_url(directory))
    sniffed = set(itertools.compress(unknown, has_header))
    for entry in sorted(files, key=lambda entry: entry.is_symlink()):
        suffix, is_visible = suffixes[entry.name], not is_hidden and entry.name[0] != "."
        if suffix in SUFFIXES:
            tree.tables += [prefix + entry.name] if is_visible else []
        elif suffix in archives.SUFFIXES:
            if is_visible and not filesystem.split_archive_path(
                directory
            ):  # Nested ones are not opened.
                tree.archives.append(prefix + entry.name)
        elif suffix in EXTENSIONS or entry.path in sniffed:
            target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            by_target.setdefault(target, entry.name)
        elif suffix in _ANNOTATION_SUFFIXES:
            tree.annotations += [prefix + entry.name] if is_visible else []
        elif suffix in OTHER_EXTENSIONS:
            tree.problems[prefix + entry.name] = f"the format {suffix} is not supported"
    names = list(by_target.values())
    tree.images += [prefix + name for name in names]
    masks = names if is_mask_directory(directory, prefix, names) else find_masks(directory, names)
    tree.problems |= {prefix + name: MASK for name in masks}
    tree.problems |= {prefix + n: HIDDEN for n in names if is_hidden or _HIDDEN_NAME.match(n)}


def _has_image_header(path: str) -> bool:
    try:
        stat_file(Source(path))
        check_header(Source(path))
    except UnreadableImageError:
        return False
    return True
