"""CSV, TSV and JSON Lines files."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from coteach.config import limits
from coteach.data.images import EXTENSIONS
from coteach.data.listing import check_row_count
from coteach.data.sources import filesystem
from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, format_cell
from coteach.data.tables.header import MAX_HEADER_ROW, build_table, is_image_name, score_header
from coteach.errors import (
    CoteachError,
    EncodingError,
    StorageError,
    format_parameter,
    quote_name,
    summarise_error,
)

_LISTED_PATH = re.compile(
    rf"([^\t]+?(?:{'|'.join(map(re.escape, EXTENSIONS))})) +([^\s,;|].*)", re.IGNORECASE
)


def read_text(path: DataPath, encoding: str) -> str:
    try:
        if filesystem.stat_path(str(path)).size > limits.MAX_TEXT_TABLE_BYTES:
            limit = limits.MAX_TEXT_TABLE_BYTES >> 30
            raise CoteachError(f"{path} is over the limit of {limit} GiB for text; use Parquet")
        text = path.read_bytes().decode(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise CoteachError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise CoteachError(f"unknown encoding {quote_name(encoding)}") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        name = "UTF-8" if encoding == "utf-8-sig" else encoding
        raise EncodingError(
            f"{path} is not {name} text; set {format_parameter('encoding')} "
            "(Windows uses cp1252 or utf-16)"
        )
    check_row_count(text.count("\n") - 1, path)
    return text


def parse_json(path: DataPath, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CoteachError(f"{path} is not JSON: {summarise_error(error)}") from error


def parse_xml(path: DataPath) -> ElementTree.Element:
    """Expat fetches no external entities, and bounds the expansion of internal ones."""
    try:
        with path.open("rb") as file:
            return ElementTree.parse(file).getroot()
    except StorageError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise CoteachError(f"{path} is not XML: {summarise_error(error)}") from error


def parse_json_lines(path: DataPath, text: str) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise CoteachError(f"line {number} of {path} is not a JSON object")
            yield record


def build_record_table(path: DataPath, objects: Iterable[dict[str, Any]]) -> Table:
    records = [{key.strip(): format_cell(value) for key, value in item.items()} for item in objects]
    if not records:
        raise CoteachError(f"{path} is empty")
    header = list(dict.fromkeys(key for record in records for key in record))
    return Table(path, header, [[record.get(key, "") for key in header] for record in records])


def parse_delimited_table(path: DataPath, text: str, known: set[str]) -> Table:
    def parse_rows(source: str, delimiter: str) -> Iterator[list[str]]:
        lines = io.StringIO(source, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return (row for row in reader if any(map(str.strip, row)))

    if listed := _parse_path_list(text):
        return Table(path, ["image", "label"], listed, " ", has_header=False)
    if words := _parse_words(text):
        return build_table(path, words, known, " ")
    candidates = [
        (score_header(row, known), -position, delimiter)
        for delimiter in ",;\t|"
        for position, row in enumerate(
            itertools.islice(parse_rows(text[:100_000], delimiter), MAX_HEADER_ROW)
        )
    ]
    if not candidates:
        raise CoteachError(f"{path} is empty")
    _, position, delimiter = max(candidates, key=lambda candidate: candidate[:2])
    # A quote that is never closed would consume the rest of the file, including this sentinel row.
    *found, last = itertools.islice(parse_rows(f"{text}\nend", delimiter), -position, None)
    if last != ["end"] or not found:
        raise CoteachError(
            f"{path} has unclosed quotes, in the row that starts {quote_name(last[0][:60])}"
        )
    return build_table(path, found, known, delimiter)


def _parse_path_list(text: str) -> list[list[str]]:
    """Return the records of a list of `path label` lines, or none for any other text."""
    records = []
    for line in filter(None, map(str.strip, io.StringIO(text, newline=None))):
        if match := _LISTED_PATH.fullmatch(line):
            records.append(list(match.groups()))
        elif not line.startswith("#"):
            return []
    return records


def _parse_words(text: str) -> list[list[str]]:
    """Return the rows of a table whose only delimiter is the space, without its `#` comments."""
    rows = []
    for line in filter(None, map(str.strip, io.StringIO(text, newline=None))):
        if not line.startswith("#"):
            rows.append(line.split())
            if (
                re.search(r'[,;\t|"]', line)
                or is_image_name(line)
                or not 1 < len(rows[-1]) == len(rows[0])
            ):
                return []
    return rows
