"""Detection data written again in its own format, with only the boxes' classes changed."""

import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

from coteach.data import boxes
from coteach.data.boxes import yolo
from coteach.data.images import EXTENSIONS
from coteach.data.listing import Listing, ReadOptions
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, get_relative_name, is_inside
from coteach.data.walk import is_ignored_name
from coteach.data.writers.changes import Changes
from coteach.data.writers.directories import make_file_name, stage_directory, try_link
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file
from coteach.urls import is_url

COPY_BUFFER_SIZE = 2**23


def write_boxes(
    listing: Listing, options: ReadOptions, changes: Changes, out: Path, copy: bool
) -> None:
    files, log = boxes.read_files(listing.path, listing.layout, options), []
    labels: dict[DataPath, dict[int, str]] = defaultdict(dict)
    for file, index, name in boxes.name_boxes(files):
        if change := changes.get(name):
            log.append([name if change.label else "", name, file.boxes[index].label, *change])
            if change.label != file.boxes[index].label:
                labels[file.path][index] = change.label
    contents = {
        file.path: file.rewrite(labels[file.path])
        if file.path in labels
        else file.path.read_bytes()
        for file in files
    }
    if listing.layout == boxes.COCO and listing.path.is_file():
        if out.suffix.lower() != ".json":
            raise CoteachError(
                f"the data is a COCO file, so {format_parameter('out')} must end in .json"
            )
        return write_file(out, contents[listing.path])
    root = listing.path
    if listing.layout == boxes.YOLO:
        root = (configuration := yolo.read_configuration(listing.path)).root
        contents = _redirect_paths(configuration, out) | contents
    if is_inside(out.resolve(), root.resolve()):
        raise CoteachError(f"{format_parameter('out', str(out))} would write into the data")
    with stage_directory(out, log) as staging:
        _mirror_directory(root, staging, contents, copy)
    return None


def _redirect_paths(configuration: yolo.Configuration, out: Path) -> dict[DataPath, bytes]:
    """A configuration or a list of images that named the original would train on its labels."""
    root, source = configuration.root, configuration.path
    old, new = (os.fsencode(f"{path}{os.sep}") for path in (root, out.absolute()))
    contents = {path: path.read_bytes().replace(old, new) for path in root.glob("*.txt")}
    if source:
        content = re.sub(rb"(?m)^path:.*\n?", b"", source.read_bytes()).replace(old, new)
        contents[source if is_inside(source, root) else root / source.name] = content
    return contents


def _mirror_directory(
    root: DataPath, out: Path, contents: dict[DataPath, bytes], copy: bool
) -> None:
    """YOLO's `.cache` files are among those left out: they would keep the old labels in force."""

    def get_target(path: DataPath) -> Path:
        parts = get_relative_name(path, root).split("/")
        return out.joinpath(*(make_file_name(part) for part in parts if part != "."))

    def mirror_file(path: DataPath) -> None:
        if path in contents or not path.is_file():
            return
        if (
            copy
            or path.suffix.lower() not in EXTENSIONS
            or not try_link(str(path), get_target(path))
        ):
            with path.open("rb") as source, get_target(path).open("wb") as target:
                shutil.copyfileobj(source, target, COPY_BUFFER_SIZE)

    for directory, subdirectories, names in root.walk(follow_symlinks=True):
        real = directory.resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_ignored_name(name) and not is_inside(real, (directory / name).resolve())
        ]
        get_target(directory).mkdir(exist_ok=True)
        paths = (directory / name for name in names if not is_ignored_name(name))
        list(map_requests(mirror_file, paths, is_url(str(root))))
    for path, content in contents.items():
        get_target(path).write_bytes(content)
