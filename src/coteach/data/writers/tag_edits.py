"""The cells that change in a table of tags, in the form that the table has."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from coteach.data.listing import Listing
from coteach.data.tables.base import SOURCE_COLUMN, Table
from coteach.data.tables.label_studio import AnnotationTable
from coteach.data.tags import find_separator, is_list, parse_tags
from coteach.data.writers.changes import Changes
from coteach.data.writers.table_edits import Edits
from coteach.errors import CoteachError, quote_name


def plan_tag_edits(
    listing: Listing, table: Table, label_columns: Sequence[str], changes: Changes
) -> list[Edits]:
    """A label cell of an edit is a list of tags, unless the table is one-hot."""
    rows, is_one_hot = listing.rows, len(label_columns) > 1
    cells = set(table.read_labels(label_columns[0]))
    has_repeats = max(Counter(zip(rows.names, rows.splits, strict=True)).values()) > 1
    has_lists = any(map(is_list, cells)) or find_separator(cells, not has_repeats)
    is_long = not (is_one_hot or has_lists or isinstance(table, AnnotationTable))
    edits, seen = list[Edits](), set[tuple[str, str]]()
    for row, source in zip(rows, table.read_optional_cells(SOURCE_COLUMN), strict=True):
        change = changes.get(row.name)
        edit: dict[str, Any] = {SOURCE_COLUMN: change.source if change else source or "given"}
        tags = parse_tags(change.label) if change else []
        if not change or not change.label:
            edits.append([] if change else [edit])
        elif is_one_hot:
            if missing := set(tags) - set(label_columns):
                raise CoteachError(
                    f"the table has no column for the tag {quote_name(min(missing))}"
                )
            known = (column for column in label_columns if column not in change.unknown_tags)
            edits.append([edit | {column: str(int(column in tags)) for column in known}])
        elif is_long:  # The image's first row is repeated for each tag.
            sets = [] if (row.name, row.split) in seen else [[tag] for tag in tags] or [[]]
            edits.append([edit | {label_columns[0]: cell} for cell in sets])
        else:
            edits.append([edit | {label_columns[0]: tags}])
        seen.add((row.name, row.split))
    return edits


def build_tag_encoder(values: Sequence[Any]) -> Callable[[list[str]], Any]:
    """Returns a function from tags to a value like the column's `values`."""
    if lists := [value for value in values if isinstance(value, list) and value]:
        return lambda tags: list(map(type(lists[0][0]), tags))
    if any(isinstance(value, dict) for value in values):
        return lambda tags: {"choices": tags}
    cells = {str(value).strip() for value in values if value is not None}
    example = max(filter(is_list, cells), key=len, default="")
    if example.startswith("{"):
        return lambda tags: json.dumps({"choices": tags}, ensure_ascii=False)
    if example:
        return str if "['" in example else lambda tags: json.dumps(tags, ensure_ascii=False)
    if not (separator := find_separator(cells, may_use_spaces=True)):
        kind = type(next((value for value in values if value is not None), ""))
        return lambda tags: (
            kind(tags[0]) if len(tags) == 1 else ";".join(tags) if kind is str else None
        )
    return (separator + " " * any(f"{separator} " in cell for cell in cells)).join
