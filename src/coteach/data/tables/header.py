"""The header of a text table or a worksheet, which may lie below a title or be missing."""

import os
from collections.abc import Collection, Sequence

from coteach.data.images import EXTENSIONS
from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, normalise_header
from coteach.errors import CoteachError, quote_name

MAX_HEADER_ROW = 20


def is_image_name(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in EXTENSIONS


def score_header(row: Sequence[str], known: Collection[str]) -> tuple[int, int]:
    """The header is the first of the top rows to name the most known columns, and then the most."""
    names = sum(normalise_header(cell) in known and not is_image_name(cell) for cell in row)
    return names, sum(map(bool, map(str.strip, row)))


def build_table(
    path: DataPath, rows: list[list[str]], known: Collection[str], delimiter: str
) -> Table:
    """`rows` start at the header, or at the first record if there is none."""
    header, width = [cell.strip() for cell in rows[0]], len(rows[0])
    for record in rows:
        if len(record) != width:
            if any(map(str.strip, record[width:])):
                raise CoteachError(
                    f"the row of {path} that starts {quote_name(record[0][:60])} has more cells "
                    "than the "
                    f"header; put quotes around cells that hold {quote_name(delimiter)}"
                )
            record[:] = (record + [""] * width)[:width]
    image_index = next((index for index, cell in enumerate(header) if is_image_name(cell)), None)
    if image_index is None and _repeats_as_data(header, rows[1:], known):
        image_index = 0
    if image_index is None:
        return Table(path, header, rows[1:], delimiter)
    header = [f"column{index + 1}" if cell else "" for index, cell in enumerate(header)]
    header[image_index] = "image"
    return Table(path, header, rows, delimiter, has_header=False)


def _repeats_as_data(header: list[str], records: list[list[str]], known: Collection[str]) -> bool:
    """Return whether the first row is a record: its last cell is also a value of that column."""
    last = max(index for index, cell in enumerate(header) if cell)
    is_named = any(normalise_header(cell) in known and not cell.isdecimal() for cell in header[:1])
    return not is_named and any(record[last].strip() == header[last] for record in records)
