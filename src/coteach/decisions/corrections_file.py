"""A run's `corrections.csv`: a view of the project's log, and a way to edit it.

A state file beside it holds the rows as they were last read or written, from which edits are told.
The log is always written first, so a process that is killed leaves only a view that is out of date.
"""

import contextlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec
from msgspec import structs

from coteach.decisions.decision import Decision
from coteach.decisions.edits import TableReader, get_row_key
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.resolution import Resolution, Resolver
from coteach.decisions.table import CorrectionsFormatter, open_corrections, parse_corrections
from coteach.errors import CoteachError, EncodingError
from coteach.files import hash_file, write_file

RowMigration = Callable[[list[Decision]], list[Decision]]


class StateHeader(NamedTuple):
    """The first line of the state file, which is read without the rest."""

    file_digest: str | None = None
    newest_id: str = ""


class _State(NamedTuple):
    keys: list[str]
    rows: list[Decision]


class CorrectionsFile:
    """The file at `path`, whose names are those of `images`.

    Attributes:
        rows: The file's rows as last read or written, with their digests and ids.
        keeps_state: False while `images` is provisional, so that the file is read anew later.
        is_detached: Whether its rows apply even if `log` lacks them, as when a run has been copied
            out of its project.
    """

    def __init__(
        self, path: Path, images: ImageIndex, log: DecisionLog, migrate_rows: RowMigration = list
    ) -> None:
        self.path, self.images, self.log = path, images, log
        self.rows: list[Decision] = []
        self.keeps_state, self.is_detached = True, log.is_isolated
        self._migrate_rows, self._keys = migrate_rows, list[str]()
        self._file_digest: str | None = None
        self._formatter = CorrectionsFormatter()
        self._resolved: tuple[int, Resolution] = -1, Resolution()

    def lock(self) -> contextlib.AbstractContextManager[object]:
        if not os.access(self.path.parent, os.W_OK):  # Nobody writes to a read-only run.
            return contextlib.nullcontext()
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"), is_singleton=True)

    def resolve(self) -> Resolution:
        """The decisions in force now. It is the same object for as long as they stay the same."""
        self.log.refresh()
        if self.import_edits() and self.is_detached:
            if self.log.is_isolated:
                self.log.discard_staged()
            self.log.stage(self.list_missing_rows(self.log), [self.images.task])
        if self._resolved[0] != self.log.revision:
            self._resolved = self.log.revision, Resolver(self.log, self.images).resolve()
        return self._resolved[1]

    def list_missing_rows(self, log: DecisionLog) -> list[Decision]:
        """The rows that `log` lacks, as decisions on this run's labels."""
        return [self._bind_to_run(row) for row in self.rows if row.id and row.id not in log.ids]

    def import_edits(self) -> bool:
        """Appends any edits to the log. Returns whether the file has changed since it was read."""
        if hash_file(self.path) == self._file_digest:
            return False
        with self.lock():
            self._file_digest = None
            self.log.refresh()
            header, (self._keys, self.rows) = _read_state(self.path)
            if (file_digest := hash_file(self.path)) is None:  # A missing file withdraws nothing.
                self._keys, self.rows = [], []
            elif file_digest != header.file_digest and self._read_edited_file(
                bool(header.file_digest)
            ):
                self._save_state(file_digest)
            self._file_digest = file_digest
        return True

    def update(self, is_edit: bool = False) -> None:
        """Writes the decisions in force. Every row that they do not replace or withdraw stays.

        Unless `is_edit`, a replaced label moves to the column `earlier_label`.
        """
        with self.lock():
            self.write_view(self.resolve(), is_edit)

    def write_view(
        self, resolution: Resolution, is_edit: bool = False, is_forced: bool = False
    ) -> None:
        """Unless `is_forced`, a file that already says the same is left untouched."""
        pending, rows = dict(resolution.latest), []
        for row in self.rows:
            if newer := None if row.box else resolution.latest.get(row.key):
                if pending.pop(row.key, None) or row.id != newer.id:
                    rows.append(_merge_rows(row, newer, is_edit))
            elif not (row.action and row.key in resolution.withdrawn):
                rows += [row] if row.action or row.label or any(row.notes.values()) else []
            elif any(row.notes.values()):
                rows.append(Decision(row.image, action="", digest=row.digest, notes=row.notes))
        rows += pending.values()
        is_changed = is_forced or len(rows) != len(self.rows)
        if is_changed or list(map(_describe_row, rows)) != list(map(_describe_row, self.rows)):
            write_file(self.path, self._formatter.format_table(rows))
            self._keys, self.rows = list(map(get_row_key, rows)), rows
            self._file_digest = hash_file(self.path)
            self._save_state(self._file_digest)

    def _read_edited_file(self, has_state: bool) -> bool:
        """Returns whether its edits are saved in the log."""
        try:
            rows = self._migrate_rows(parse_corrections(open_corrections(self.path)))
        except EncodingError as error:
            raise CoteachError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8") from error
        modified = min(datetime.fromtimestamp(self.path.stat().st_mtime, UTC), datetime.now(UTC))
        baseline = {key: row for key, row in zip(self._keys, self.rows, strict=True) if row.id}
        keys, resolver = list(map(get_row_key, rows)), Resolver(self.log, self.images)
        reader = TableReader(resolver, baseline, modified)
        edits = reader.find_edits(reader.forget_withdrawn(rows, keys) if has_state else rows, keys)
        new = [self._bind_to_run(edits.rows[index]) for index in edits.imported + edits.decided]
        new += map(resolver.build_withdrawal, edits.deleted)
        self._keys, self.rows = keys, edits.rows
        return self.log.try_append(new, [self.images.task])

    def _bind_to_run(self, row: Decision) -> Decision:
        is_own = row.renamed_class or self.images.find_rows(row.digest)
        return structs.replace(row, task=self.images.task.id) if is_own else row

    def _save_state(self, file_digest: str | None) -> None:
        newest = max(((row.time, row.id) for row in self.rows if row.id), default=(None, ""))
        lines = StateHeader(file_digest, newest[1]), _State(self._keys, self.rows)
        if self.keeps_state and os.access(self.path.parent, os.W_OK):
            write_file(_get_state_path(self.path), b"\n".join(map(msgspec.json.encode, lines)))


def read_state_header(path: Path) -> StateHeader:
    """`path` is that of the corrections."""
    with (
        contextlib.suppress(OSError, msgspec.DecodeError),
        _get_state_path(path).open("rb") as file,
    ):
        return msgspec.json.decode(file.readline(), type=StateHeader)
    return StateHeader()


def _read_state(path: Path) -> tuple[StateHeader, _State]:
    """Without a state every row is read as new, which adds nothing that the log already has."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        header, _, body = _get_state_path(path).read_bytes().partition(b"\n")
        return msgspec.json.decode(header, type=StateHeader), msgspec.json.decode(body, type=_State)
    return StateHeader(), _State([], [])


def _get_state_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.state")


def _describe_row(row: Decision) -> tuple[object, ...]:
    return row.image, row.action, row.label, row.digest, row.id


def _merge_rows(row: Decision, newer: Decision, is_edit: bool) -> Decision:
    """The user's notes stay."""
    if row.id == newer.id and not row.notes:
        return newer
    notes = (
        row.notes if row.id == newer.id else row.notes | {k: v for k, v in newer.notes.items() if v}
    )
    if row.action and row.id != newer.id and row.verdict != newer.verdict and not is_edit:
        notes = notes | {"earlier_label": row.verdict[1] or "(dropped)"}
    return structs.replace(newer, notes=notes)
