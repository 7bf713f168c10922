"""A table of decisions, as people read, edit and pass it on."""

import contextlib
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from coteach.data import columns
from coteach.data.labels import parse_label_cell
from coteach.data.listing import ReadOptions, normalise_image_name
from coteach.data.readers.table import open_table
from coteach.data.safe_csv import format_csv_lines, unescape_formula
from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, format_cell
from coteach.decisions.decision import Decision
from coteach.errors import CoteachError, build_unknown_name_error, format_names

DIGEST_PREFIX = "sha256:"  # It also keeps a spreadsheet from reading a digest as a number.
# Written after `image` and `label`. From `shown_label` on, only where a row has a value.
COLUMNS = (
    *("action", "source", "answered_label", "decided_at", "image_digest"),
    *("shown_label", "label_column", "adds_class", "copy_count", "image_box", "renamed_class"),
)
_OPTIONAL_CELLS: dict[str, Callable[[Decision], str]] = {
    "shown_label": operator.attrgetter("shown"),
    "label_column": operator.attrgetter("column"),
    "adds_class": lambda d: "true" if d.adds_class else "",
    "copy_count": lambda d: str(d.copy_count) if d.copy_count > 1 else "",
    "image_box": operator.attrgetter("box"),
    "renamed_class": operator.attrgetter("renamed_class"),
}
TASK_NAME_KEY = "coteach_image"  # In a Label Studio task: the image's name in the data.
AUDIT_COLUMNS = ("suggested", "p_wrong", "suspect", "outlier", "outlier_score")


def open_corrections(source: Any, encoding: str = "utf-8-sig") -> Table:
    """`source` is a path, a pandas frame, or labels by image as a mapping or a series."""
    if isinstance(source, str | os.PathLike):
        return open_table(Path(source), ReadOptions(encoding=encoding))
    if getattr(source, "ndim", 0) == 2 and hasattr(source, "iloc"):
        from coteach.data.frames import read_frame_columns

        cells = read_frame_columns(source, ["image", "label"])
    elif isinstance(source, Mapping) or hasattr(source, "iloc"):
        cells = {"image": list(source.keys()), "label": [label for _, label in source.items()]}
    else:
        raise CoteachError(
            f"corrections must be a path, a pandas frame or a dict, not {type(source).__name__}"
        )
    records = [list(map(format_cell, row)) for row in zip(*cells.values(), strict=True)]
    return Table(Path("corrections"), list(cells), records)


def is_audit_table(table: Table) -> bool:
    """Whether this is a run's `labels.csv`, which also lists every label that nobody has seen."""
    return len(table.find_columns(AUDIT_COLUMNS)) > 1 or bool(table.find_columns(["p_wrong"]))


def parse_corrections(table: Table) -> list[Decision]:
    """One for each row. A row with no label and no `drop` decides nothing."""
    images = (
        table.find_columns([TASK_NAME_KEY])
        or table.find_columns(["image"])
        or table.find_columns(columns.IMAGE_NAMES)
        or table.find_columns(columns.ID_NAMES)
    )
    labels = table.find_columns(["label"]) or table.find_columns(columns.LABEL_NAMES)
    if len(images) != 1 or len(labels) != 1:
        raise CoteachError(
            f"{table.path} needs one 'image' and one 'label' column; "
            f"it has {format_names(table.header)}"
        )
    roles = {found[0]: name for name in COLUMNS if (found := table.find_columns([name]))}
    cells = {name: table.read_cells(column) for column, name in roles.items()}
    cells |= {"image": table.read_cells(images[0]), "label": table.read_labels(labels[0])}
    ignored = (
        table.find_columns([*AUDIT_COLUMNS, "split", "ambiguous"]) if is_audit_table(table) else []
    )
    if TASK_NAME_KEY in table.header:  # The other columns are the labelling tool's.
        ignored = table.header
    notes = {
        column: table.read_cells(column)
        for column in table.header
        if column and column not in {*images, *labels, *roles, *ignored}
    }

    def read_row(source: Mapping[str, list[str]], row: int) -> dict[str, str]:
        return {name: unescape_formula(column[row]) for name, column in source.items()}

    return [
        _parse_row(defaultdict(str, read_row(cells, row)), read_row(notes, row), table.path)
        for row in range(len(cells["image"]))
    ]


def _parse_row(cells: dict[str, str], notes: dict[str, str], path: DataPath) -> Decision:
    action, tags = cells["action"].lower(), parse_label_cell(cells["label"])
    if action not in {"", "label", "drop"}:
        raise build_unknown_name_error(
            f"action in {path}:", cells["action"], ["label", "drop"], CoteachError
        )
    digest, time = b"", None
    with contextlib.suppress(ValueError):  # Without these, a row is read as one typed by hand.
        digest = bytes.fromhex(cells["image_digest"].removeprefix(DIGEST_PREFIX))
        time = datetime.fromisoformat(cells["decided_at"]).astimezone(UTC)
    return Decision(
        image=cells["image"],
        label=cells["label"] if len(tags) > 1 else "".join(tags),
        action="drop" if action == "drop" else "label" if tags else "",
        source=cells["source"] or "review",
        digest=digest,
        box=cells["image_box"],
        answered=cells["answered_label"],
        column=cells["label_column"],
        shown=cells["shown_label"],
        adds_class=cells["adds_class"].lower() == "true",
        copy_count=int(count)
        if (count := cells["copy_count"].removesuffix(".0")).isdecimal() and action == "drop"
        else 1,
        time=time,
        notes=notes,
        renamed_class=cells["renamed_class"],
    )


class CorrectionsFormatter:
    """Remembers its last table's lines, since the review page writes it after each decision."""

    def __init__(self) -> None:
        self._header: list[str] = []
        self._lines: dict[int, tuple[Decision, str]] = {}  # by the identity of the decision

    def format_table(self, decisions: Sequence[Decision]) -> str:
        notes = list(dict.fromkeys(column for d in decisions for column in d.notes))
        optional = [n for n, get_cell in _OPTIONAL_CELLS.items() if any(map(get_cell, decisions))]
        # The user's own columns come before those that only a program reads.
        header = ["image", "label", *COLUMNS[:2], *notes, *COLUMNS[2:5], *optional]

        def format_row(d: Decision) -> list[str]:
            return [
                *(d.image, d.label, d.action, d.source if d.action else ""),
                *(d.notes.get(column, "") for column in notes),
                *(d.answered, d.time.isoformat() if d.time else ""),
                DIGEST_PREFIX + d.digest.hex() if d.digest else "",
                *(_OPTIONAL_CELLS[name](d) for name in optional),
            ]

        lines = self._lines if header == self._header else {}
        new = [d for d in decisions if id(d) not in lines]
        first_line, *new_lines = format_csv_lines([header, *map(format_row, new)])
        lines |= {id(d): (d, line) for d, line in zip(new, new_lines, strict=True)}
        self._header, self._lines = header, {id(d): lines[id(d)] for d in decisions}
        return first_line + "".join(lines[id(d)][1] for d in decisions)


def match_names(typed_names: Collection[str], names: Collection[str]) -> dict[str, str]:
    """The data's own name for each that fits one image. A name typed by hand may have fewer or
    more directories, no extension, another case, or no leading zeros."""
    found = {name: name for name in typed_names if name in names}
    if len(found) == len(typed_names):
        return found
    by_form: dict[str, list[str]] = defaultdict(list)
    for name in names:
        parts = normalise_image_name(name).casefold().split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        suffix = PurePosixPath(parts[-1]).suffix
        forms = {*tails, *(tail.removesuffix(suffix) for tail in tails)}
        for form in forms | {str(int(form)) for form in forms if form.isdecimal()}:
            by_form[form].append(name)
    for image in set(typed_names) - found.keys():
        key = normalise_image_name(image).casefold()
        candidates = by_form.get(key, [])
        while not candidates and "/" in key:  # It may start above the data's own directory.
            key = key.partition("/")[2]
            candidates = [
                n
                for n in by_form.get(key, [])
                if normalise_image_name(n).count("/") == key.count("/")
            ]
        if len(candidates) == 1:
            found[image] = candidates[0]
    return found
