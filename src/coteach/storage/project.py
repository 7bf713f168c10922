"""The runs of a project, and their corrections."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path

from coteach.data.listing import Listing
from coteach.decisions.corrections_file import CorrectionsFile, read_state_header
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import LOG_NAME, DecisionLog
from coteach.errors import CoteachError, format_parameter
from coteach.files import hash_file
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.locations import find_project_log_path, find_run_log_path, get_log_path
from coteach.storage.migrations.corrections import migrate_rows
from coteach.storage.migrations.images import read_run_images
from coteach.storage.reading import read_record
from coteach.storage.record import Record


def try_read_record(directory: Path) -> Record | None:
    with contextlib.suppress(CoteachError):
        return read_record(directory)
    return None


def open_run_log(directory: Path, record: Record, path: str | Path | None = None) -> DecisionLog:
    """The log at `path`, by default that of the run's project."""
    path = get_log_path(path) if path else find_run_log_path(directory, record)
    return DecisionLog(path, is_isolated=not record.settings.get("history", True))


def open_corrections_file(
    directory: Path, record: Record, log: DecisionLog, nearby: Listing | None = None
) -> CorrectionsFile:
    """`nearby` is as for `read_run_images`."""
    images = read_run_images(directory, record, nearby).index
    migrate = functools.partial(migrate_rows, directory, record, images)
    file = CorrectionsFile(directory.resolve() / schema.CORRECTIONS, images, log, migrate)
    file.keeps_state = (directory / schema.IMAGES).exists()
    return file


def open_run_corrections(
    directory: Path, record: Record, log_path: Path | None = None
) -> CorrectionsFile:
    """The run's file, once its log has the edits of all the project's runs."""
    file = open_corrections_file(directory, record, open_run_log(directory, record, log_path))
    file.is_detached |= not log_path and not find_project_log_path(directory, record)
    file.resolve()
    import_run_edits(file.log, file.images, [directory.parent])
    return file


def list_runs(log_path: Path, parents: Iterable[Path], file_name: str) -> list[tuple[Path, Record]]:
    """The project's runs that have `file_name`, in the order in which that was modified.

    They are looked for in `parents`, and one or two levels below the log's directory.
    """
    root = log_path.parent
    patterns = [(root, "*"), (root, "*/*"), *((parent, "*") for parent in parents)]
    paths = {path.resolve() for base, glob in patterns for path in base.glob(f"{glob}/{file_name}")}
    runs = []
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path)):
        if not (record := try_read_record(directory := path.parent)):
            continue
        # An earlier format names no project, so the run's location must.
        between = [p for p in directory.parents if p.is_relative_to(root) and p != root]
        is_near = directory.is_relative_to(root) or directory.parent.name == "runs"
        is_near &= not any((p / name).exists() for p in between for name in (".git", LOG_NAME))
        if find_run_log_path(directory, record) == log_path if record.decisions else is_near:
            runs.append((directory, record))
    return runs


def import_run_edits(
    log: DecisionLog,
    images: ImageIndex,
    parents: Iterable[Path],
    nearby: Listing | None = None,
) -> None:
    """Appends to `log` what has been edited in the corrections of its runs. A file with a mistake
    is an error only if its run has some of `images`."""
    if not log.path or log.is_isolated:
        return
    unlogged = []
    for directory, record in list_runs(log.path, parents, schema.CORRECTIONS):
        path, is_related = directory / schema.CORRECTIONS, False
        header = read_state_header(path)
        try:
            # A run that names no project may have been read into another one's log first.
            is_unread = (
                not record.decisions and header.newest_id and header.newest_id not in log.ids
            )
            if is_unread or header.file_digest != hash_file(path):
                file = open_corrections_file(directory, record, log, nearby)
                is_related = any(map(images.find_rows, file.images.digests))
                file.import_edits()
                if is_unread:
                    log.try_append(file.list_missing_rows(log), [file.images.task])
            elif header.newest_id and record.settings.get("history", True):
                unlogged.append((header.newest_id, path))
        except (CoteachError, OSError) as error:
            if is_related:
                raise CoteachError(f"in the corrections of {directory}: {error}") from error
    if missing := [path for newest_id, path in unlogged if newest_id not in log.ids]:
        logger.warning(
            f"{missing[-1]} has decisions that {log.path} lacks, so they do not apply. "
            f"To add them, pass that file as {format_parameter('corrections')}."
        )
