"""Table files of every supported format."""

import csv
from collections.abc import Collection

from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, normalise_header
from coteach.data.tables.cvat import read_cvat
from coteach.data.tables.label_studio import detect_annotations, read_label_studio
from coteach.data.tables.text import (
    build_record_table,
    parse_delimited_table,
    parse_json_lines,
    read_text,
)
from coteach.errors import CoteachError, summarise_error

TEXT_SUFFIXES = {".csv", ".tsv", ".txt"}
JSON_SUFFIXES = {".jsonl", ".ndjson"}
PARQUET_SUFFIXES = {".parquet", ".pq"}
EXCEL_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | PARQUET_SUFFIXES | EXCEL_SUFFIXES
TOOL_SUFFIXES = {".json", ".xml"}  # tables only where they are named, not when found in a directory


def read_table(path: DataPath, encoding: str, known_columns: Collection[str]) -> Table:
    """`known_columns` distinguish the header of a text table from any title above it."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        from coteach.data.tables.parquet import read_parquet

        return read_parquet(path)
    known = set(map(normalise_header, known_columns))
    if path.suffix.lower() in EXCEL_SUFFIXES:
        from coteach.data.tables.excel import read_workbook

        return read_workbook(path, known)
    if path.suffix.lower() == ".xml":
        return read_cvat(path)
    text = read_text(path, encoding)
    if path.suffix.lower() == ".json":
        return read_label_studio(path, text)
    if path.suffix.lower() in JSON_SUFFIXES:
        return build_record_table(path, parse_json_lines(path, text))
    try:
        return detect_annotations(parse_delimited_table(path, text, known))
    except csv.Error as error:
        raise CoteachError(
            f"cannot read {path}: {summarise_error(error)}; check its quotes"
        ) from error
