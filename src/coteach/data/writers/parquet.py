"""A Parquet table rewritten with other labels, under its original schema."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coteach.data.labels import ClassMatcher
from coteach.data.tables.base import OUTPUT_COLUMNS
from coteach.data.writers.encoders import build_encoder
from coteach.data.writers.table_edits import Edits
from coteach.errors import CoteachError, quote_name

BATCH_SIZE = 1024


def write_parquet(
    table: Any, label_columns: Sequence[str], edits: Sequence[Edits], out: Path
) -> None:
    schema, edited = table.file.schema_arrow, {c for row in edits for edit in row for c in edit}
    for column in OUTPUT_COLUMNS:
        if column in edited and column not in schema.names:
            schema = schema.append(pa.field(column, pa.string()))
    encoders = {c: _build_encoder(table, c, len(label_columns) > 1) for c in label_columns}
    start = 0
    with pq.ParquetWriter(out, schema) as writer:
        for batch in table.file.iter_batches(BATCH_SIZE):
            batch_edits, start = edits[start : start + len(batch)], start + len(batch)
            kept = batch.take(
                pa.array([n for n, row in enumerate(batch_edits) for _ in row], "int64")
            )
            kept_edits = [edit for row in batch_edits for edit in row]
            arrays = kept.columns + [pa.nulls(len(kept), pa.string())] * (
                len(schema) - kept.num_columns
            )
            for column in edited:
                encode, index = encoders.get(column, str), schema.names.index(column)
                cells = {n: encode(e[column]) for n, e in enumerate(kept_edits) if column in e}
                try:
                    arrays[index] = _replace_values(arrays[index], cells)
                except (pa.ArrowException, OverflowError) as error:
                    raise CoteachError(
                        f"column {quote_name(column)} cannot hold the corrected labels"
                    ) from error
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _build_encoder(table: Any, column: str, is_one_hot: bool) -> Callable[[Any], Any]:
    encode = build_encoder(table.file.read([column]).column(0).to_pylist(), is_one_hot)
    if not (names := table.get_class_names(column)):
        return encode
    find_class = ClassMatcher(names).find_class

    def find_code(label: str) -> str:
        if not (name := find_class(label)):
            raise CoteachError(
                f"column {quote_name(column)} has no number for the class {quote_name(label)}"
            )
        return name if table.is_ordered(column) else str(names.index(name))

    return lambda cell: encode(
        find_code(cell) if isinstance(cell, str) else [*map(find_code, cell)]
    )


def _replace_values(array: Any, replacements: dict[int, Any]) -> Any:
    if not replacements:
        return array
    values = [replacements.get(index, value) for index, value in enumerate(array.to_pylist())]
    if not pa.types.is_dictionary(array.type):
        return pa.array(values, array.type)
    # Unused categories and their order are part of the column's type in pandas.
    categories = dict.fromkeys([*array.dictionary.to_pylist(), *replacements.values()])
    codes = {category: code for code, category in enumerate(categories)}
    return pa.DictionaryArray.from_arrays(
        pa.array(map(codes.get, values), array.type.index_type),
        pa.array(categories, array.type.value_type),
        ordered=array.type.ordered,
    )
