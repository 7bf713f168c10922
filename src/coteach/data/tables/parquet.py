"""Parquet tables, with Hugging Face's embedded images and class names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from coteach.data.labels import parse_label_cell
from coteach.data.listing import check_row_count
from coteach.data.sources import filesystem
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.parquet import open_parquet
from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, format_cell
from coteach.errors import CoteachError, quote_name, summarise_error
from coteach.urls import is_url


@dataclass(frozen=True)
class ParquetTable(Table):
    file: Any = None

    def read_cells(self, column: str) -> list[str]:
        if self._is_binary(column):
            return [""] * self.file.metadata.num_rows
        values = self._read_leaf(f"{column}.path" if self.holds_images(column) else column)
        return [format_cell(value).strip() for value in values]

    def read_labels(self, column: str) -> list[str]:
        codes, names = self.read_cells(column), self.get_class_names(column)
        if not names or self.is_ordered(column):
            return codes
        by_code = {str(code): name for code, name in enumerate(names)} | {"-1": "", "": ""}
        lists = {cell: parse_label_cell(cell) for cell in set(codes)}
        if unknown_codes := {code for cell in lists.values() for code in cell} - set(by_code):
            raise CoteachError(
                f"column {quote_name(column)} holds {min(unknown_codes)}, which names no class"
            )
        labels = {c: format_cell([by_code[code] for code in cell]) for c, cell in lists.items()}
        return [labels[cell] for cell in codes]

    def count_rows(self) -> int:
        return int(self.file.metadata.num_rows)

    def is_ordered(self, column: str) -> bool:
        kind = self.file.schema_arrow.field(column).type
        return bool(pa.types.is_dictionary(kind) and kind.ordered)

    def get_class_names(self, column: str) -> list[str]:
        if self.is_ordered(column):
            with _translate_errors(self.path):
                values = self.file.read([column]).column(0).combine_chunks().dictionary
            return list(map(format_cell, values.to_pylist()))
        try:
            metadata = json.loads(self.file.schema_arrow.metadata[b"huggingface"])
            feature = metadata["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]]
        except (TypeError, LookupError, ValueError, AttributeError):
            return []

    def holds_images(self, column: str) -> bool:
        kind = self.file.schema_arrow.field(column).type
        paired = pa.types.is_struct(kind) and {"bytes", "path"} <= {part.name for part in kind}
        return paired or self._is_binary(column)

    def find_embedded_rows(self, column: str) -> list[bool] | None:
        if not self.holds_images(column):
            return None
        # The file's statistics nearly always say that no image is absent, which saves a read.
        metadata = self.file.metadata
        chunks = [
            chunk.statistics
            for group in map(metadata.row_group, range(metadata.num_row_groups))
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema == f"{column}.bytes"
        ]
        if all(chunk is not None and chunk.null_count == 0 for chunk in chunks):
            return [True] * metadata.num_rows
        with _translate_errors(self.path):
            batches = self.file.iter_batches(64, columns=[f"{column}.bytes"])
            return [ok for b in batches for ok in b.column(0).flatten()[0].is_valid().to_pylist()]

    def _is_binary(self, column: str) -> bool:
        return self.file.schema_arrow.field(column).type in (pa.binary(), pa.large_binary())

    def _read_leaf(self, leaf: str) -> list[Any]:
        def read_row_group(group: int) -> pa.Table:
            return open_parquet(path, self.file.metadata).read_row_group(group, [leaf], False)

        path, groups = str(self.path), range(self.file.num_row_groups)
        with _translate_errors(self.path):
            if len(groups) > 1 and is_url(path) and not filesystem.split_archive_path(path):
                table = pa.concat_tables(map_requests(read_row_group, groups))  # a request for each
            else:
                table = self.file.read([leaf])
            values: list[Any] = table.flatten().column(0).to_pylist()
        return values


def read_parquet(path: DataPath) -> ParquetTable:
    with _translate_errors(path):
        file = open_parquet(str(path))
    check_row_count(file.metadata.num_rows, path)
    return ParquetTable(path, file.schema_arrow.names, file=file)


@contextmanager
def _translate_errors(path: DataPath) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise CoteachError(f"cannot read {path} as Parquet: {summarise_error(error)}") from error
