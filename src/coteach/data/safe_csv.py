"""CSV that is safe to open in a spreadsheet."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def escape_formula(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


def format_csv(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "".join(format_csv_lines(itertools.chain([header], rows)))


def format_csv_lines(rows: Iterable[Iterable[str]]) -> list[str]:
    lines: list[str] = []
    # The writer quotes a carriage return only if it is in the line terminator.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    writer.writerows(map(escape_formula, row) for row in rows)
    return [f"{line[:-2]}\n" for line in lines]
