"""The cells that change in a relabelled table, whatever its file format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from coteach.data.labels import ClassMatcher, parse_label_cell
from coteach.data.listing import Listing
from coteach.data.tables.base import (
    RESOLVED_COLUMN,
    SOURCE_COLUMN,
    VOTE_COLUMN,
    Table,
    format_cell,
)
from coteach.data.writers.changes import Changes
from coteach.errors import CoteachError, quote_name

# The new cells, by column, of each row that a row becomes: one, or none if it is dropped.
type Edits = list[dict[str, Any]]


def plan_edits(
    listing: Listing,
    table: Table,
    label_columns: Sequence[str],
    changes: Changes,
    renames: Mapping[str, str],
) -> list[Edits]:
    """Return an edit for each row. Votes are changed only by `renames`."""
    rows = listing.rows
    usable = Counter((row.name, row.split) for row in rows if not row.problem)
    has_votes = RESOLVED_COLUMN in table.header or max(usable.values(), default=0) > 1
    renamed = {row.name for row in rows if row.label in renames}
    sources, votes = map(table.read_optional_cells, (SOURCE_COLUMN, VOTE_COLUMN))
    edits: list[Edits] = []
    for row, source, vote in zip(rows, sources, votes, strict=True):
        change = changes.get(row.name)
        if change and not change.label:
            edits.append([])
            continue
        edit = {SOURCE_COLUMN: change.source if change else source or "given"}
        if has_votes:
            if row.label in renames:
                edit |= _encode_label(renames[row.label], label_columns)
            is_resolved = source in ("reviewed", "model-labelled")
            if change and (change.source != "renamed" or row.name not in renamed or is_resolved):
                edit[RESOLVED_COLUMN] = change.label
        elif change:
            edit |= _encode_label(change.label, label_columns)
            if row.annotator and source in ("", "given", "renamed") and change.source != "renamed":
                edit[VOTE_COLUMN] = vote or renames.get(row.label, row.label)
        edits.append([edit])
    return edits


def _encode_label(label: str, label_columns: Sequence[str]) -> dict[str, str]:
    if len(label_columns) == 1:
        return {label_columns[0]: label}
    if not (name := ClassMatcher(label_columns).find_class(label)):
        raise CoteachError(f"the one-hot table has no column for the class {quote_name(label)}")
    return {column: str(int(column == name)) for column in label_columns}


class LabelEncoder:
    """Gives a new label the type and the spelling that its column already uses."""

    def __init__(self, values: Sequence[Any], is_one_hot: bool) -> None:
        self._values: dict[str, Any] = {}
        for value in {repr(value): value for value in values}.values():
            cell = format_cell(value).strip()
            if is_one_hot:
                self._values.setdefault(str(int(cell.lower() in ("1", "1.0", "true"))), value)
            elif len(labels := parse_label_cell(cell)) == 1:
                self._values.setdefault(labels[0], value)

    def encode_label(self, label: str) -> Any:
        if label in self._values:
            return self._values[label]
        example = next(iter(self._values.values()), "")
        item = example[0] if isinstance(example, list) else example
        value: Any = label
        if isinstance(item, bool) and label.lower() in ("0", "1", "false", "true"):
            value = label.lower() in ("1", "true")
        elif isinstance(item, int | float) and label.replace(".", "", 1).lstrip("-").isdecimal():
            value = float(label) if "." in label else type(item)(label)
        return [value] if isinstance(example, list) else value
