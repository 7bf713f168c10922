"""A table as columns of text."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from coteach.data.labels import normalise_label
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath
from coteach.errors import CoteachError, quote_name

# The columns that `relabel` adds.
SOURCE_COLUMN = "label_source"  # where each label came from
RESOLVED_COLUMN = "resolved_label"  # with several rows for an image: what overrides their votes
VOTE_COLUMN = "annotator_label"  # with one row for each image: the annotator's replaced label
OUTPUT_COLUMNS = SOURCE_COLUMN, RESOLVED_COLUMN, VOTE_COLUMN


@dataclass(frozen=True)
class Table:
    path: DataPath
    header: list[str]
    records: list[list[str]] = field(default_factory=list)
    delimiter: str = ","
    has_header: bool = True

    def read_cells(self, column: str) -> list[str]:
        position = self.header.index(column)
        return [record[position].strip() for record in self.records]

    def read_optional_cells(self, column: str) -> list[str]:
        """Return empty cells if the table lacks `column`."""
        return self.read_cells(column) if column in self.header else [""] * self.count_rows()

    def read_labels(self, column: str) -> list[str]:
        labels = self.read_cells(column)
        if multiline := [label for label in set(labels) if "\n" in label]:
            raise CoteachError(
                f"the label {quote_name(min(multiline)[:60])} spans lines; check its quotes"
            )
        return labels

    def read_votes(self, column: str) -> list[str]:
        """Return the label that each row contributes to its image."""
        return self.read_labels(column)

    def get_class_names(self, column: str) -> list[str]:
        return []

    def count_rows(self) -> int:
        return len(self.records)

    def is_ordered(self, column: str) -> bool:
        """Return whether the column's class names are grades, in order."""
        return False

    def holds_images(self, column: str) -> bool:
        return False

    def find_embedded_rows(self, column: str) -> list[bool] | None:
        """Return whether each row embeds its image, or None if the column embeds none."""
        return None

    def get_sources(self) -> list[Source] | None:
        """Return each row's image, or None if the images must be located by name."""
        return None

    def find_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns called one of `names`, in any case, and with spaces or underscores."""
        keys = {normalise_header(name) for name in names}
        return [column for column in self.header if normalise_header(column) in keys]


def normalise_header(name: str) -> str:
    return normalise_label(name).replace(" ", "_")


def format_cell(value: Any) -> str:
    """Convert a cell to text. A list keeps its brackets, so that multiple labels are detected."""
    if isinstance(value, list) and len(value) <= 1:
        return format_cell(value[0] if value else None)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).encode(errors="backslashreplace").decode()
