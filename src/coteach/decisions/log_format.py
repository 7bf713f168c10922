"""The text of `coteach-decisions.csv`.

Every row is one line that is complete by itself, and their order has no meaning, so the union of
the lines of two versions of the file is their merge.
"""

import csv
import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from coteach.data.safe_csv import format_csv_lines, unescape_formula
from coteach.decisions.decision import Decision, make_portable
from coteach.decisions.table import DIGEST_PREFIX
from coteach.decisions.task import Task
from coteach.errors import CoteachError, quote_name, summarise_error

FORMAT_VERSION = 1
COLUMNS = (
    *("format", "id", "action", "image", "label", "answered_label", "source", "decided_at"),
    *("image_digest", "task", "withdraws", "renamed_class", "shown_label", "label_column"),
    "details",
)
HEADER = ",".join(COLUMNS)
CLASS_ACTION = "class"  # A task has one such row for each class.
# The fields of `Decision` that the JSON object in the column `details` holds, with their defaults.
_DETAILS = {
    name: getattr(Decision(""), name)
    for name in (
        *("adds_class", "copy_count", "was_reviewed", "sample_size"),
        *("fingerprint", "origin", "notes", "tag"),
    )
}
_CONFLICT_MARKERS = ("<<<<<<<", "|||||||", "=======", ">>>>>>>")
_ESCAPED = re.compile(r"[%\r\n]")


class Entries(NamedTuple):
    decisions: list[Decision]
    tasks: list[Task]  # Several with one id are parts of one task.


def format_entries(entries: Entries) -> str:
    """The lines, without the header."""
    rows = [*(row for task in entries.tasks for row in _format_task(task))]
    rows += map(_format_decision, entries.decisions)
    escaped = (row if not _ESCAPED.search("".join(row)) else map(_escape_cell, row) for row in rows)
    return "".join(format_csv_lines(escaped))


def _escape_cell(cell: str) -> str:
    return _ESCAPED.sub(lambda match: quote(match[0]), cell)


def parse_entries(content: bytes, path: Path, first_line: int = 1) -> Entries:
    """Repeated headers and git's conflict markers are skipped, so an unresolved merge is read."""
    entries, number = Entries([], []), first_line
    try:
        for number, line in enumerate(content.decode("utf-8-sig").split("\n"), first_line):  # noqa: B007
            line = line.removesuffix("\r")
            if line.strip(",") and line != HEADER and not line.startswith(_CONFLICT_MARKERS):
                _parse_line(line, entries)
    except (ValueError, TypeError, AttributeError, RecursionError, csv.Error) as error:
        raise CoteachError(
            f"cannot read line {number} of {path}: {summarise_error(error)}"
        ) from error
    return entries


def _format_task(task: Task) -> Iterable[list[str]]:
    for label, prefixes in task.prefixes.items():
        cells = {"format": str(FORMAT_VERSION), "id": task.id, "action": CLASS_ACTION}
        cells |= {"label": label, "details": DIGEST_PREFIX + " ".join(map(bytes.hex, prefixes))}
        yield [cells.get(column, "") for column in COLUMNS]


def _format_decision(d: Decision) -> list[str]:
    assert d.time is not None
    details = {name: value for name in _DETAILS if (value := getattr(d, name)) != _DETAILS[name]}
    return [
        *(str(FORMAT_VERSION), d.id, d.action, make_portable(d.image), d.label, d.answered),
        *(d.source, d.time.isoformat(), DIGEST_PREFIX + d.digest.hex(), d.task, d.withdraws),
        *(d.renamed_class, d.shown, d.column),
        json.dumps(details, ensure_ascii=False, separators=(",", ":")) if details else "",
    ]


def _parse_line(line: str, entries: Entries) -> None:
    cells = next(csv.reader([line])) if '"' in line else line.split(",")
    if cells[0].isdecimal() and int(cells[0]) > FORMAT_VERSION:
        raise ValueError(f"it has format version {cells[0]}; upgrade coteach")
    if len(cells) != len(COLUMNS) or cells[0] != str(FORMAT_VERSION):
        raise ValueError("it is not a row of a coteach decision log")
    if "'" in line or "%" in line:
        cells = [unquote(unescape_formula(cell)) for cell in cells]
    _, row_id, action, image, label, answered, source, time, digest, task, *rest = cells
    withdraws, renamed_class, shown, column, details = rest
    if action == CLASS_ACTION:
        prefixes = list(map(bytes.fromhex, details.removeprefix(DIGEST_PREFIX).split()))
        return entries.tasks.append(Task(row_id, {label: prefixes}))
    if action not in ("label", "drop", "withdraw"):
        raise ValueError(f"unknown action {quote_name(action)}")
    values = json.loads(details) if details else {}
    if any(type(value) is not type(_DETAILS.get(name)) for name, value in values.items()):
        raise ValueError(f"invalid details {details}")
    return entries.decisions.append(
        Decision(
            image,
            label,
            action,  # type: ignore[arg-type]
            source,
            digest=bytes.fromhex(digest.removeprefix(DIGEST_PREFIX)),
            answered=answered,
            column=column,
            shown=shown,
            time=datetime.fromisoformat(time).astimezone(UTC),
            renamed_class=renamed_class,
            id=row_id,
            task=task,
            withdraws=withdraws,
            **values,
        )
    )
