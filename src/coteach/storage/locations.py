"""Where a run's data and its project's log are, also after the project is moved or cloned."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from coteach.data.sources.paths import parse_path
from coteach.decisions.log import find_log_path
from coteach.errors import CoteachError, format_parameter
from coteach.files import expand_path
from coteach.storage.record import Record
from coteach.urls import is_url


class Relocation(NamedTuple):
    """The move of the directory that holds both a run and its data; empty if there was none."""

    old_root: str = ""
    new_root: str = ""

    def locate_path(self, path: str) -> str:
        if not self.old_root or not Path(path).is_relative_to(self.old_root):
            return path
        moved = str(Path(self.new_root, Path(path).relative_to(self.old_root)))
        return path if os.path.lexists(path) and not os.path.lexists(moved) else moved


def get_relative_path(path: str | Path, directory: Path) -> str | None:
    """Returns None for a URL, and for a path on another drive."""
    if is_url(str(path)) or Path(os.path.abspath(path)).drive != directory.resolve().drive:
        return None
    return Path(os.path.relpath(path, directory.resolve())).as_posix()


def find_relocation(directory: Path, record: Record) -> Relocation:
    if not (relative_path := record.data.relative_path):
        return Relocation()
    old = Path(record.data.path)
    new = Path(os.path.normpath(directory.resolve() / relative_path))
    is_range = "{" in new.name  # of shards
    if new == old or not parse_path(str(new.parent if is_range else new)).exists():
        return Relocation()
    depth = sum(part != ".." for part in PurePosixPath(relative_path).parts)
    return Relocation(*(str(Path(*path.parts[: len(path.parts) - depth])) for path in (old, new)))


def find_data_path(directory: Path, record: Record) -> str:
    return find_relocation(directory, record).locate_path(record.data.path)


def get_log_path(setting: str | Path | None) -> Path:
    """The log of a new run, from its setting `decisions`."""
    if not setting:
        return find_log_path()
    if not (path := expand_path(setting).resolve()).parent.is_dir():
        raise CoteachError(
            f"the directory of {format_parameter('decisions', str(setting))} does not exist"
        )
    return path


def find_run_log_path(directory: Path, record: Record) -> Path:
    """The log of the project that made a run, or else that of the working directory."""
    return find_project_log_path(directory, record) or find_log_path()


def find_project_log_path(directory: Path, record: Record) -> Path | None:
    """None for a run that has left its project, or that predates projects."""
    if not (summary := record.decisions):
        return None
    directory, recorded = directory.resolve(), Path(summary.path)
    relative = Path(os.path.normpath(directory / (summary.relative_path or recorded)))
    if relative.is_file() or relative == recorded or find_relocation(directory, record).old_root:
        path = relative
    elif recorded.is_file():
        path = recorded
    else:
        return None
    if record.given_settings.get("decisions"):
        return path
    candidates = find_log_path(path.parent), find_log_path(directory)
    if existing := next(filter(Path.is_file, candidates), None):
        return existing
    # The first decision creates it in the working directory then or now, whichever is nearer.
    for candidate in sorted((path, find_log_path()), key=lambda p: len(p.parts), reverse=True):
        if directory.is_relative_to(candidate.parent) and candidate.parent.name != "runs":
            return path if candidate.parent == directory else candidate
    return path
