"""`coteach-decisions.csv`, the append-only file that holds all of a project's decisions."""

import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import filelock

from coteach.decisions.decision import Decision
from coteach.decisions.log_format import HEADER, Entries, format_entries, parse_entries
from coteach.decisions.task import Task
from coteach.errors import CoteachError
from coteach.files import write_atomically, write_file
from coteach.progress import logger

LOG_NAME = "coteach-decisions.csv"


def find_log_path(start: Path | None = None) -> Path:
    """The nearest log from `start`, by default the working directory, up to a git root or to below
    the home directory. If there is none, the path at which the first decision creates one."""
    start, home = (start or Path.cwd()).resolve(), Path(os.path.expanduser("~")).resolve()
    for directory in (start, *start.parents):
        if directory == home != start:
            break
        if (directory / LOG_NAME).exists():
            return directory / LOG_NAME
        if directory == home or (directory / ".git").exists():
            break
    return start / LOG_NAME


class DecisionLog:
    """The file's rows, together with any that are staged in memory.

    Attributes:
        path: None to read and write nothing.
        is_isolated: Whether the file's rows are ignored. New rows are still appended to it.
        decisions: By id and task, withdrawals included.
        revision: Increases whenever the rows change.
    """

    def __init__(self, path: Path | None, is_isolated: bool = False) -> None:
        self.path, self.is_isolated = path and path.resolve(), is_isolated or path is None
        if self.path and self.path.is_dir():
            raise CoteachError(f"{path} is a directory, not a file of decisions")
        self.decisions: dict[tuple[str, str], Decision] = {}
        self.tasks: dict[str, Task] = {}
        self.ids: set[str] = set()
        self.withdrawn_ids: set[str] = set()
        self.revision = 0
        self._staged = Entries([], [])
        self._content = b""
        self._status: tuple[int, ...] = ()
        self._saved_tasks: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        """Reads what other processes, or git, have changed."""
        if self.is_isolated or not self.path or (status := _stat_file(self.path)) == self._status:
            return
        content = self.path.read_bytes() if status else b""
        is_appended = self._content.endswith(b"\n") and content.startswith(self._content)
        known = self._content if is_appended else b""
        entries = parse_entries(content[len(known) :], self.path, known.count(b"\n") + 1)
        if not is_appended:
            self._clear()
        self._insert(entries)
        self._saved_tasks |= {task.id for task in entries.tasks}
        self._content, self._status = content, status

    def lock(self) -> AbstractContextManager[object]:
        """Excludes other writers. It is reentrant."""
        if not self.path:
            return nullcontext()
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"), is_singleton=True)

    def stage(self, decisions: Sequence[Decision], tasks: Iterable[Task] = ()) -> None:
        """Adds rows in memory. Unless the log is isolated, the next `append` saves them."""
        if entries := self._select_new(decisions, tasks):
            self._staged.decisions.extend(entries.decisions)
            self._staged.tasks.extend(entries.tasks)
            self._insert(entries)

    def discard_staged(self) -> None:
        self._staged, self._content, self._status = Entries([], []), b"", ()
        self._clear()
        self.refresh()

    def append(self, decisions: Sequence[Decision], tasks: Iterable[Task] = ()) -> None:
        """Saves the rows that are new, with those of `tasks` that they name.

        Raises:
            OSError: If the file cannot be written. It is then unchanged.
        """
        if not (entries := self._select_new(decisions, tasks)):
            return
        if self.path:
            with self.lock():
                self.refresh()
                staged = [] if self.is_isolated else self._staged.decisions
                self._write(self.path, [*staged, *entries.decisions], entries.tasks)
        if self.is_isolated:
            self.stage(*entries)
        else:
            self._staged = Entries([], [])
            self.refresh()

    def try_append(self, decisions: Sequence[Decision], tasks: Sequence[Task] = ()) -> bool:
        """Like `append`, but in a read-only project the rows apply without being saved."""
        try:
            self.append(decisions, tasks)
        except OSError as error:
            logger.warning(
                f"Cannot write to {self.path} ({error.strerror}); it lacks new decisions."
            )
            self.stage(decisions, tasks)
            return False
        return True

    def _select_new(self, decisions: Sequence[Decision], tasks: Iterable[Task]) -> Entries | None:
        new = {(d.id, d.task): d for d in decisions if (d.id, d.task) not in self.decisions}
        named = {task for _, task in new}
        return Entries([*new.values()], [t for t in tasks if t.id in named]) if new else None

    def _write(self, path: Path, decisions: list[Decision], tasks: list[Task]) -> None:
        is_new = not path.exists()
        if not is_new and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        content = b"" if is_new else path.read_bytes() if self.is_isolated else self._content
        by_id = self.tasks | {task.id: task for task in tasks}
        unsaved = sorted({d.task for d in decisions} & by_id.keys() - self._saved_tasks)
        lines = format_entries(Entries(decisions, [by_id[task] for task in unsaved]))
        with write_atomically(path) as temporary_path:
            with temporary_path.open("wb") as file:
                file.write(content or HEADER.encode())
                file.write(b"\n" * (not content.endswith(b"\n")) + lines.encode())
            if not is_new:
                shutil.copymode(path, temporary_path)
        self._saved_tasks.update(unsaved)
        if is_new:
            _configure_union_merge(path)

    def _clear(self) -> None:
        self.decisions, self.tasks, self.ids, self._saved_tasks = {}, {}, set(), set()
        self.withdrawn_ids = set()
        self._insert(self._staged)

    def _insert(self, entries: Entries) -> None:
        self.decisions |= {(d.id, d.task): d for d in entries.decisions}
        self.ids.update(d.id for d in entries.decisions)
        self.withdrawn_ids.update(i for d in entries.decisions for i in d.withdraws.split())
        for part in entries.tasks:
            self.tasks.setdefault(part.id, Task(part.id)).prefixes.update(part.prefixes)
        self.revision += 1


def _stat_file(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _configure_union_merge(path: Path) -> None:
    """In a git work tree, makes git merge the log without conflicts."""
    attributes = path.with_name(".gitattributes")
    content = attributes.read_bytes() if attributes.is_file() else b""
    name = os.fsencode(path.name)
    if any((parent / ".git").exists() for parent in path.parents) and name not in content:
        separator = b"\n" * (content[-1:] not in (b"", b"\n"))
        write_file(attributes, content + separator + name.replace(b" ", b"?") + b" merge=union\n")
