"""A copy of a directory in which some files are replaced, and images may be links."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coteach.data.boxes.base import build_mapping
from coteach.data.images import EXTENSIONS
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, get_relative_name, is_inside, join_path
from coteach.data.walk import is_ignored_name
from coteach.data.writers.directories import make_file_name, try_link
from coteach.urls import is_url

COPY_BUFFER_SIZE = 2**23


@dataclass
class Mirror:
    root: DataPath
    contents: dict[DataPath, bytes]  # replacements
    # Files outside `root` that are included, each with its path relative to the output.
    external_files: dict[DataPath, Path] = field(default_factory=dict)

    def get_target(self, path: DataPath) -> Path:
        """Return the path relative to the output. One outside `root` loses its leading `..`."""
        parts = get_relative_name(path, self.root).split("/")
        target = Path(*(make_file_name(part) for part in parts if part not in (".", "..")))
        return self.external_files.get(path, target)

    def write_files(self, output_directory: Path, archives: Sequence[str], copy: bool) -> None:
        """`archives` are the names of those under `root` that are extracted."""

        def write_file(item: tuple[Path, DataPath]) -> None:
            target, path = output_directory / item[0], item[1]
            target.parent.mkdir(parents=True, exist_ok=True)
            if path in self.contents:
                target.write_bytes(self.contents[path])
            elif path.is_file() and (
                copy or path.suffix.lower() not in EXTENSIONS or not try_link(str(path), target)
            ):
                with path.open("rb") as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, COPY_BUFFER_SIZE)

        paths = list(self.external_files)
        for root in (self.root, *(join_path(self.root, name) for name in archives)):
            for directory, files in walk_files(root):
                (output_directory / self.get_target(directory)).mkdir(parents=True, exist_ok=True)
                paths += [p for p in files if get_relative_name(p, self.root) not in archives]
        sources = build_mapping(
            ((self.get_target(path), path) for path in paths),
            lambda target, first, second: f"both {first} and {second} would be written to {target}",
        )
        list(map_requests(write_file, sources.items(), is_url(str(self.root))))


def walk_files(root: DataPath) -> Iterator[tuple[DataPath, list[DataPath]]]:
    """Yield each directory and its files, except YOLO's `.cache` files, which hold old labels."""
    for directory, subdirectories, names in root.walk(follow_symlinks=True):
        real_path = directory.resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_ignored_name(name) and not is_inside(real_path, (directory / name).resolve())
        ]
        yield directory, [directory / name for name in names if not is_ignored_name(name)]
