"""A table rewritten with other labels, in its original format."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coteach.data import columns, tables
from coteach.data.columns import SOURCE_COLUMN
from coteach.data.labels import ClassMatcher
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers.table import open_table
from coteach.data.tables.base import Table, format_cell
from coteach.data.tables.text import parse_json_lines, read_text
from coteach.data.writers.changes import Change, Changes
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_atomically


def write_table(listing: Listing, options: ReadOptions, changes: Changes, out: Path) -> None:
    suffix = listing.path.suffix.lower()
    suffix = ".csv" if suffix in tables.EXCEL_SUFFIXES | tables.TOOL_SUFFIXES else suffix
    if out.suffix.lower() != suffix:
        raise CoteachError(
            f"the data is a {listing.path.suffix} table, "
            f"so {format_parameter('out')} must end in {suffix}"
        )
    table = open_table(listing.path, options)
    by_row = [changes.get(row.name) for row in listing.rows]
    taken = [column for role, column in listing.columns.items() if role not in ("label", "one-hot")]
    label_columns = columns.find_label_columns(table, options, taken)
    for change in filter(None, by_row):
        if len(label_columns) > 1 and change.label and change.label not in label_columns:
            raise CoteachError(f"the one-hot table has no column for the class {change.label!r}")
    with write_atomically(out) as temporary_path:
        if suffix in tables.PARQUET_SUFFIXES:
            return _write_parquet(table, label_columns, by_row, temporary_path)
        with temporary_path.open(
            "w", encoding=options.encoding.removesuffix("-sig"), newline=""
        ) as file:
            if suffix in tables.JSON_SUFFIXES:
                text = read_text(table.path, options.encoding)
                for record in _apply_changes(
                    parse_json_lines(table.path, text), label_columns, by_row
                ):
                    file.write(json.dumps(record) + "\n")
            else:
                _write_delimited(table, label_columns, by_row, file)
    return None


def _apply_changes(
    records: Any,
    label_columns: Sequence[Any],
    by_row: Sequence[Change | None],
    source_column: Any = SOURCE_COLUMN,
    names: Sequence[str] = (),
) -> Any:
    """The records that stay, with their label cells and their source set."""
    for record, change in zip(records, by_row, strict=True):
        if change is None:
            yield record | {source_column: record.get(source_column) or "given"}
        elif change.label:
            cells: list[Any] = [change.label]
            if len(label_columns) > 1:
                cells = [int(change.label == name) for name in names or label_columns]
            yield (
                record
                | dict(zip(label_columns, cells, strict=True))
                | {source_column: change.source}
            )


def _write_delimited(
    table: Table, label_columns: list[str], by_row: list[Change | None], file: Any
) -> None:
    header = table.header if SOURCE_COLUMN in table.header else [*table.header, SOURCE_COLUMN]
    writer = csv.writer(file, delimiter=table.delimiter, lineterminator="\n")
    if table.has_header:
        writer.writerow(header)
    records = (dict(enumerate(record)) for record in table.records)  # Headers may repeat.
    indices = [header.index(column) for column in label_columns]
    for record in _apply_changes(
        records, indices, by_row, header.index(SOURCE_COLUMN), label_columns
    ):
        cells = list(record.values())[: None if table.has_header else -1]
        if table.delimiter == " ":  # a list of `path label` lines, which has no quoting
            file.write(" ".join(cells) + "\n")
        else:
            writer.writerow(cells)


def _write_parquet(
    table: Any, label_columns: list[str], by_row: list[Change | None], out: Path
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = table.file.schema_arrow
    if SOURCE_COLUMN not in schema.names:
        schema = schema.append(pa.field(SOURCE_COLUMN, pa.string()))
    is_ordered, names = table.is_ordered(label_columns[0]), table.get_class_names(label_columns[0])
    if names:
        find_class = ClassMatcher(names).find_class
        if new := {c.label for c in by_row if c and c.label and not find_class(c.label)}:
            raise CoteachError(
                f"column {label_columns[0]!r} has no number for the class {min(new)!r}"
            )
        codes = {name: str(code) for code, name in enumerate(names)}
        by_row = [c and c._replace(label=codes.get(find_class(c.label) or "", "")) for c in by_row]
    touched, start = [name for name in (*label_columns, SOURCE_COLUMN) if name in table.header], 0
    with pq.ParquetWriter(out, schema) as writer:
        for batch in table.file.iter_batches(1024):
            changes, start = by_row[start : start + len(batch)], start + len(batch)
            stored = batch.select(touched).to_pylist()
            for record in stored if is_ordered else ():
                record[label_columns[0]] = codes.get(format_cell(record[label_columns[0]]))
            records = list(_apply_changes(stored, label_columns, changes))
            kept = batch.filter(
                pa.array([change is None or bool(change.label) for change in changes])
            )
            arrays = {name: kept.column(name) for name in kept.schema.names}
            for name in (*label_columns, SOURCE_COLUMN):
                cells = [None if r[name] is None else format_cell(r[name]) or None for r in records]
                try:
                    kind = schema.field(name).type
                    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
                    lists = [[cell] if cell else [] for cell in cells] if is_list else None
                    arrays[name] = (
                        pa.array(lists) if lists else pa.array(cells, pa.string())
                    ).cast(pa.int32() if is_ordered and name != SOURCE_COLUMN else kind)
                    if is_ordered and name != SOURCE_COLUMN:
                        grades = pa.DictionaryArray.from_arrays(arrays[name], names, ordered=True)
                        arrays[name] = grades.cast(kind)
                except pa.ArrowException as error:
                    raise CoteachError(
                        f"column {name!r} cannot hold the corrected labels"
                    ) from error
            writer.write_table(pa.table(arrays, schema))
