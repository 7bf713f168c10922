"""The first worksheet of an Excel workbook."""

import io
from collections.abc import Collection
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from coteach.data.sources.paths import DataPath
from coteach.data.tables.base import Table, format_cell
from coteach.data.tables.header import MAX_HEADER_ROW, build_table, score_header
from coteach.errors import CoteachError, summarise_error


def read_workbook(path: DataPath, known: Collection[str]) -> Table:
    try:
        has_merged_cells = path.suffix.lower() != ".ods"
        workbook = CalamineWorkbook.from_object(
            path if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        )
        sheet = workbook.get_sheet_by_index(0, load_merged_cells=has_merged_cells)
        cells = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise CoteachError(f"cannot read the workbook {path}: {summarise_error(error)}") from error
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # One label for several rows.
        for merged_row in cells[top + 1 : bottom + 1]:
            merged_row[left] = cells[top][left]
    rows = [
        row for row in (list(map(format_cell, row)) for row in cells) if any(map(str.strip, row))
    ]
    if not rows:
        raise CoteachError(f"{path} is empty")
    start = max(range(min(len(rows), MAX_HEADER_ROW)), key=lambda n: score_header(rows[n], known))
    return build_table(path, rows[start:], known, ",")
