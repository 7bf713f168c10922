"""Resolution of a table's cells to files. All cells are relative to one root directory:
a file that is missing there is never replaced by one of the same name elsewhere."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from coteach.data.images import EXTENSIONS
from coteach.data.listing import normalise_image_name
from coteach.data.masks import find_masks
from coteach.data.sources import archives, filesystem
from coteach.data.sources.paths import (
    DataPath,
    VirtualPath,
    get_relative_name,
    is_inside,
    join_path,
    normalise_path,
)
from coteach.data.splits import CONTAINER_NAMES, find_split
from coteach.data.walk import Entry, is_hidden_name, list_entries
from coteach.errors import AccessError, CoteachError, format_parameter
from coteach.urls import check_no_credentials, is_url

SEARCH_DEPTH, ANCESTOR_COUNT, PROBE_COUNT = 4, 3, 16
# A table is untrusted input, so it cannot direct requests to a host of its choice.
OBJECT_STORES = ("s3://", "gs://", "hf://")

_EXTERNAL_PATH = re.compile(r"/|[a-z]+:/")  # an absolute path or a URL, from another machine
UPLOAD_DIRECTORY = "/data/upload/"  # Label Studio's
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to a file name.
_UPLOAD_MARKER = "\0"  # starts a name in the form that Django gives to an upload

Matches = dict[str, list[str]]  # cell: the files that it could mean
Index = dict[str, list[tuple[str, str]]]  # last component: (normalised relative path, real path)


def locate_files(
    cells: Collection[str],
    base: DataPath,
    split: str | None,
    search_nearby: bool,
    is_required: bool = True,
) -> Matches:
    """`split` is the one that the cells are known to belong to. With `search_nearby`, cells that
    match nothing under `base` are tried from its ancestors, in its sibling `images`, and in the
    archives that it holds. URLs of object stores are followed unless a local copy is found.
    Neither archives nor URLs are tried unless the images are required."""
    urls = [cell for cell in cells if is_required and cell.startswith(OBJECT_STORES)]
    if urls and is_url(str(base)):
        return _find_direct(cells, base) | _find_objects(urls)
    found = _locate_paths(cells, base, split, search_nearby)
    if urls and not any(url in found for url in urls):
        return found | _find_objects(urls)
    if cells and not found and search_nearby and is_required:
        return _search_archives(cells, base, split)
    return found


def _locate_paths(
    cells: Collection[str], base: DataPath, split: str | None, search_nearby: bool
) -> Matches:
    found = _find_direct(cells, base)
    unresolved = [cell for cell in cells if cell not in found]
    if len(unresolved) <= len(found):
        # The root is `base`. The remaining cells may differ in case, slashes or extension.
        return found | (
            _search_directory(unresolved, base, split, only_base=True) if unresolved else {}
        )
    for ancestor in list(base.parents)[:ANCESTOR_COUNT] if search_nearby and not found else ():
        with contextlib.suppress(AccessError):
            nested = [cell for cell in cells if "/" in cell]
            if is_url(str(ancestor)):  # A sample saves a request for every cell.
                sample = sorted(nested)[:: 1 + len(nested) // PROBE_COUNT]
                nested = nested if _find_direct(sample, ancestor) else []
            above = _find_direct(nested, ancestor)
            if 2 * len(above) > len(cells):
                return above
    found = _search_directory(cells, base, split) | found
    if found or not search_nearby:
        return found
    for entry in _list_readable_entries(base.parent):
        is_candidate = entry.name.lower() in CONTAINER_NAMES or (
            split and find_split(entry.name) == split
        )
        if (
            is_candidate
            and entry.is_dir()
            and (found := _search_directory(cells, base.parent / entry.name, split))
        ):
            break
    return found


def _list_readable_entries(directory: DataPath) -> list[Entry]:
    with contextlib.suppress(AccessError):
        if isinstance(directory, VirtualPath) or os.access(directory, os.R_OK):
            return list_entries(directory)
    return []


def _find_direct(cells: Collection[str], base: DataPath) -> Matches:
    root = f"{base}/"
    paths = {c: c if os.path.isabs(c) else root + c for c in cells if not is_url(c)}
    if isinstance(base, VirtualPath):
        paths = {cell: normalise_path(path.replace("\\", "/")) for cell, path in paths.items()}
        filesystem.prefetch_files(paths.values())
    return {c: [path.replace("/./", "/")] for c, path in paths.items() if filesystem.is_file(path)}


def _find_objects(urls: Collection[str]) -> Matches:
    for url in urls:
        check_no_credentials(url)
    filesystem.prefetch_files(urls)
    return {url: [url] for url in urls if filesystem.is_file(url)}


def _search_archives(cells: Collection[str], base: DataPath, split: str | None) -> Matches:
    """Search the archives in `base`, as for `train.csv` beside `train.zip`."""
    names = [
        entry.name
        for entry in _list_readable_entries(base)
        if entry.name.lower().endswith(archives.SUFFIXES)
        and not entry.is_dir()
        and not is_hidden_name(entry.name)
    ]
    return _search_directory(cells, base, split, archive_names=names) if names else {}


def _search_directory(
    cells: Collection[str],
    base: DataPath,
    split: str | None,
    only_base: bool = False,
    archive_names: Sequence[str] = (),
) -> Matches:
    forms = {cell: _list_forms(cell) for cell in cells}
    requested = {form.rpartition("/")[2] for part in forms.values() for form in part}
    index: Index = defaultdict(list)
    for name in archive_names or [""]:
        _index_files(index, join_path(base, name), f"{name}/" if name else "", requested)
    by_root: dict[str, Matches] = defaultdict(dict)
    depths: dict[str, int] = {}
    for cell in cells:
        for root, depth, path in _find_matches(forms[cell], index):
            by_root[root].setdefault(cell, []).append(path)
            depths[root] = depth
    if only_base:
        return by_root[""]
    # Of an external path, as many components must match as do for most cells.
    required_depth = depths.get(
        max(by_root, key=lambda p: (len(by_root[p]), depths[p]), default=""), 0
    )
    return _select_roots(
        {p: m for p, m in by_root.items() if depths[p] >= required_depth}, base, split
    )


def _select_roots(by_root: dict[str, Matches], base: DataPath, split: str | None) -> Matches:
    """Merge roots that hold different file names, as the parts of a large download do. Of roots
    that hold the same names, choose one."""
    root_splits = {p: next(filter(None, map(find_split, p.split("/"))), None) for p in by_root}
    if split == "train" or (split and split in root_splits.values()):
        by_root = {p: matches for p, matches in by_root.items() if root_splits[p] in (split, None)}

    def rank_root(root: str) -> tuple[bool, bool, bool]:
        words = set(re.split(r"[^a-z]+", root))
        return root == "", root_splits[root] == (split or "train"), bool(words & CONTAINER_NAMES)

    found: Matches = defaultdict(list)
    owners: dict[str, str] = {}
    for root in sorted(by_root, key=lambda p: (rank_root(p), len(by_root[p])), reverse=True):
        overlapping = [owners[cell] for cell in by_root[root] if cell in owners]
        smaller_count = min(len(by_root[root]), len(by_root[overlapping[0]])) if overlapping else 1
        if 2 * len(overlapping) < smaller_count:
            for cell, paths in by_root[root].items():
                found[cell] += paths
                owners.setdefault(cell, root)
        elif rank_root(overlapping[0]) == rank_root(root) and 2 * len(overlapping) > len(owners):
            raise CoteachError(
                f"both {base / overlapping[0]} and {base / root} hold the table's images; "
                f"set {format_parameter('image_directory')} to one of them"
            )
    return dict(found)


def _list_forms(cell: str) -> list[str]:
    """Return the normalised paths that a cell may mean, in order of preference."""
    path = normalise_image_name(cell).casefold()
    if "?d=" in path:  # Label Studio's local storage
        return ["/" + normalise_image_name(unquote(cell.partition("?d=")[2])).casefold()]
    if not _EXTERNAL_PATH.match(path):
        return [path]
    decoded = normalise_image_name(unquote(cell)).casefold()
    if UPLOAD_DIRECTORY not in path:
        return [path, decoded]
    directory, _, name = decoded.rpartition("/")
    return [path, decoded, f"{directory}/{_make_upload_name(_UPLOAD_PREFIX.sub('', name))}"]


def _make_upload_name(name: str) -> str:
    """Django replaces spaces in an upload's name by underscores, and removes punctuation."""
    return _UPLOAD_MARKER + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _index_files(index: Index, base: DataPath, base_prefix: str, requested: set[str]) -> None:
    """Add the files whose names, with or without extension, are `requested`."""
    has_uploads = any(name.startswith(_UPLOAD_MARKER) for name in requested)
    for directory, subdirectories, names in base.walk(follow_symlinks=True):
        parts, real = PurePosixPath(get_relative_name(directory, base)).parts, directory.resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if len(parts) < SEARCH_DEPTH
            and not is_hidden_name(name)
            and not is_inside(real, (directory / name).resolve())
        ]
        prefix = base_prefix + "".join(f"{part}/" for part in parts)
        names = [
            n
            for n in names
            if os.path.splitext(n)[1].lower() in EXTENSIONS and not is_hidden_name(n)
        ]
        paths = {name: normalise_image_name(prefix + name).casefold() for name in names}
        by_id = [n for n in names if os.path.splitext(paths[n])[0].rpartition("/")[2] in requested]
        masks = set(find_masks(str(directory), by_id))
        forms = [
            *paths.items(),
            *((n, os.path.splitext(paths[n])[0]) for n in by_id if n not in masks),
        ]
        for name, path in paths.items() if has_uploads else ():
            parent, separator, last = path.rpartition("/")
            forms.append((name, parent + separator + _make_upload_name(last)))
        for name, form in forms:
            if (last := form.rpartition("/")[2]) in requested:
                index[last].append((form, f"{directory}/{name}"))


def _find_matches(forms: list[str], index: Index) -> Iterator[tuple[str, int, str]]:
    """For each matching file, yield the root that the cell is relative to, how many directories of
    an external path match, and the file."""
    cell = next((form for form in forms if form.rpartition("/")[2] in index), "")
    for form, path in index.get(cell.rpartition("/")[2], ()):
        if _EXTERNAL_PATH.match(cell):
            shared = os.path.commonprefix([cell.split("/")[::-1], form.split("/")[::-1]])
            yield form.removesuffix("/".join(shared[::-1])), len(shared) - 1, path
        elif form == cell or form.endswith(f"/{cell}"):
            yield form.removesuffix(cell), 0, path
