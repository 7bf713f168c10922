"""A table rewritten with other labels, in its original format."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from coteach.data import columns, tables
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers.table import open_table
from coteach.data.tables import label_studio
from coteach.data.tables.base import OUTPUT_COLUMNS, RESOLVED_COLUMN, Table
from coteach.data.tables.text import parse_json, parse_json_lines, read_text
from coteach.data.writers.changes import Changes
from coteach.data.writers.encoders import build_encoder
from coteach.data.writers.table_edits import Edits, plan_edits
from coteach.data.writers.tag_edits import plan_tag_edits
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_atomically


def write_table(
    listing: Listing, options: ReadOptions, changes: Changes, out: Path, renames: Mapping[str, str]
) -> None:
    suffix = listing.path.suffix.lower()
    suffixes = [".csv" if suffix in tables.EXCEL_SUFFIXES | tables.TOOL_SUFFIXES else suffix]
    suffixes += [suffix] * (suffix == ".json")
    if (suffix := out.suffix.lower()) not in suffixes:
        raise CoteachError(
            f"the data is a {listing.path.suffix} table, "
            f"so {format_parameter('out')} must end in {' or '.join(suffixes)}"
        )
    table = open_table(listing.path, options)
    taken = [column for role, column in listing.columns.items() if role not in ("label", "one-hot")]
    label_columns = columns.find_label_columns(table, options, taken)
    if listing.is_multi_label:
        edits = plan_tag_edits(listing, table, label_columns, changes)
    else:
        edits = plan_edits(listing, table, label_columns, changes, renames)
    with write_atomically(out) as temporary_path:
        if suffix in tables.PARQUET_SUFFIXES:
            from coteach.data.writers.parquet import write_parquet

            return write_parquet(table, label_columns, edits, temporary_path)
        encoding = options.encoding.removesuffix("-sig")
        with temporary_path.open("w", encoding=encoding, newline="") as file:
            if suffix in tables.JSON_SUFFIXES:
                records = list(
                    parse_json_lines(table.path, read_text(table.path, options.encoding))
                )
                edited = _edit_records(records, label_columns, edits)
                file.writelines(f"{json.dumps(record)}\n" for record in edited)
            elif suffix == ".json":
                items = parse_json(table.path, read_text(table.path, options.encoding))
                edit = _edit_tasks if any(map(label_studio.is_task, items)) else _edit_records
                json.dump(list(edit(items, label_columns, edits)), file)
            else:
                _write_delimited(table, label_columns, edits, file)
    return None


def _edit_records(
    records: Sequence[dict[str, Any]], label_columns: Sequence[str], edits: Sequence[Edits]
) -> Iterator[dict[str, Any]]:
    keys = {key.strip(): key for record in records for key in record}
    encoders = {
        column: build_encoder([r.get(keys[column]) for r in records], len(label_columns) > 1)
        for column in label_columns
    }
    for record, row_edits in zip(records, edits, strict=True):
        for edit in row_edits:
            yield record | {
                keys.get(column, column): encoders[column](cell) if column in encoders else cell
                for column, cell in edit.items()
            }


def _edit_tasks(
    tasks: Sequence[dict[str, Any]], label_columns: Sequence[str], edits: Sequence[Edits]
) -> Iterator[dict[str, Any]]:
    """Edit Label Studio's tasks in place. Added columns go into each task's `data`."""
    controls = {column: name for name, column in label_studio.list_controls(tasks).items()}
    rows, kept = list(label_studio.iterate_annotations(tasks)), {}
    results = (result for _, annotation in rows for result in annotation.get("result") or ())
    templates = {r.get("from_name", "label"): r for r in results if "choices" in r.get("value", ())}
    for (task, annotation), row_edits in zip(rows, edits, strict=True):
        if not row_edits:
            continue
        kept[id(task)] = task
        for column, cell in row_edits[0].items():
            if column not in controls:
                task.get("data", task)[column] = cell
                continue
            if not annotation:
                task["annotations"] = [*(task.get("annotations") or ()), annotation]
            name, answers = controls[column], annotation.get("result") or []
            own = [r for r in answers if r.get("from_name", "label") == name and "value" in r]
            if not own:
                template = {key: value for key, value in templates[name].items() if key != "id"}
                own = [template | {"value": {}}]
                annotation["result"] = [*answers, *own]
            own[-1]["value"]["choices"] = cell if isinstance(cell, list) else [cell]
    return iter(kept.values())


def _write_delimited(
    table: Table, label_columns: Sequence[str], edits: Sequence[Edits], file: TextIO
) -> None:
    edited_columns = {column for row in edits for edit in row for column in edit}
    added = [c for c in OUTPUT_COLUMNS if c in edited_columns and c not in table.header]
    # A list of `path label` lines has no header and no quoting, so it cannot hold empty cells.
    has_header = table.has_header or RESOLVED_COLUMN in added
    has_spaces = any(" " in str(cell) for row in edits for edit in row for cell in edit.values())
    needs_quoting = has_header and (len(added) > 1 or has_spaces)
    delimiter = "\t" if table.delimiter == " " and needs_quoting else table.delimiter
    header = [*table.header, *added]
    indices = {column: header.index(column) for column in edited_columns}
    encoders = {
        c: build_encoder(table.read_cells(c), len(label_columns) > 1) for c in label_columns
    }
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    if has_header:
        writer.writerow(header)
    for record, edit in ((r, e) for r, row in zip(table.records, edits, strict=True) for e in row):
        cells = [*record, *[""] * len(added)]
        for column, cell in edit.items():
            cells[indices[column]] = encoders[column](cell) if column in encoders else cell
        cells = cells if has_header else cells[: len(record)]
        if delimiter == " ":
            file.write(" ".join(cells) + "\n")
        else:
            writer.writerow(cells)
