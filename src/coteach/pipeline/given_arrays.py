"""A user's own features or probabilities, as rows that match a data set's images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coteach.auditing import inputs
from coteach.cache import compute_digest
from coteach.data.columns import ID_NAMES, IMAGE_NAMES
from coteach.data.dataset import DROPPED, Dataset
from coteach.data.labels import ClassMatcher
from coteach.data.listing import Listing
from coteach.decisions.images import compute_row_digests
from coteach.decisions.table import match_names
from coteach.errors import CoteachError, format_names, format_parameter, quote_name, summarise_error
from coteach.files import expand_path


class GivenArray(NamedTuple):
    parameter: str  # as an error names it
    values: np.ndarray
    images: list[str] | None  # each row's name, where the source has them
    columns: list[str]

    def identify_rows(self, listing: Listing, project: Path) -> Listing:
        """Digests for rows without images: of their table and name, or else of their values."""
        rows = listing.rows
        if "image" in listing.columns:
            digests = compute_row_digests(str(listing.path), rows.names, project)
        else:
            values = enumerate(self._select_rows(listing, rows.names))
            digests = [compute_digest(row.tobytes() + b"%d" % n) for n, row in values]
        return replace(listing, rows=replace(rows, digests=digests))

    def align_rows(self, listing: Listing, dataset: Dataset) -> np.ndarray:
        """A row for each image of `dataset`."""
        return self._select_rows(
            listing, [name for samples in dataset.splits.values() for name in samples.names]
        )

    def _select_rows(self, listing: Listing, needed: list[str]) -> np.ndarray:
        """Without names, the rows are those of the table, or the images of the directories in the
        order of their paths."""
        names = listing.rows.names
        if self.images is not None:
            matched = match_names(set(self.images), set(names))
            names = [matched.get(name, "") for name in self.images]
        elif not listing.header:
            names = [row.name for row in listing.rows if row.problem in ("", DROPPED)]
        if len(names) != len(self.values):
            raise CoteachError(
                f"{self.parameter} has {len(self.values):,} rows, "
                f"and {listing.path} has {len(names):,}"
            )
        positions = {name: row for row, name in reversed(list(enumerate(names)))}
        if missing := [name for name in needed if name not in positions]:
            raise CoteachError(f"{self.parameter} has no row for {format_names(missing, 3)}")
        return np.asarray(self.values[[positions[name] for name in needed]])

    def align_classes(self, classes: Sequence[str], declared: Sequence[str]) -> "GivenArray":
        """Columns in the order of `classes`. Unnamed ones are in scikit-learn's: numbers by value,
        and text by code point; or, where labels are codes, in that of their `declared` names."""
        find_class = ClassMatcher(classes).find_class
        columns = [name if find_class(name) else name.removeprefix("p_") for name in self.columns]
        if not set(classes) <= set(map(find_class, columns)):
            if not all(map(str.isdecimal, columns)):
                absent = sorted(set(classes) - set(map(find_class, columns)))
                raise CoteachError(f"{self.parameter} has no column for {format_names(absent)}")
            is_numeric = all(name.removeprefix("-").isdecimal() for name in classes)
            columns = sorted(classes, key=int) if is_numeric else sorted(classes)
            if len(declared) == self.values.shape[1]:
                columns = list(declared)
            elif is_numeric and self.values.shape[1] > len(classes):  # Some classes do not occur.
                columns = list(map(str, range(self.values.shape[1])))
        positions = {find_class(name): column for column, name in enumerate(columns)}
        if len(columns) != self.values.shape[1] or not set(classes) <= set(positions):
            raise CoteachError(
                f"{self.parameter} has {self.values.shape[1]:,} columns, "
                f"for {len(classes):,} classes"
            )
        values = inputs.convert_probabilities(self.values, None, len(columns))
        values = values[:, [positions[name] for name in classes]] + np.float32(1e-12)
        return self._replace(values=values / values.sum(1, keepdims=True), columns=list(classes))


def read_array(source: Any, name: str) -> GivenArray:
    """`source` is a `.npy` or Parquet file, a pandas frame, or an array."""
    parameter = format_parameter(name)
    images: list[str] | None = None
    columns: list[str] = []
    if isinstance(source, str | os.PathLike):
        path = expand_path(source)
        if path.suffix.lower() not in (".npy", ".parquet", ".pq"):
            raise CoteachError(f"{parameter} must be a .npy or Parquet file, not {path}")
        try:
            if path.suffix.lower() == ".npy":
                source = np.load(path, mmap_mode="r", allow_pickle=False)
            else:
                source, images, columns = _read_parquet(path)
        except (OSError, ValueError, EOFError) as error:
            raise CoteachError(f"cannot read {path}: {summarise_error(error)}") from error
    elif hasattr(source, "iloc") and source.ndim == 2:
        columns = list(map(str, source.columns))
        images = list(source.index) if all(isinstance(name, str) for name in source.index) else None
    return GivenArray(
        parameter, inputs.convert_matrix(source, parameter, None, None), images, columns
    )


def _read_parquet(path: Path) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """Reads one column of lists, or else every column of floats, and any image names."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read()
    named = [
        c for name in (*IMAGE_NAMES, *ID_NAMES) for c in table.column_names if c.lower() == name
    ]
    images = list(map(str, table[named[0]].to_pylist())) if named else None
    for field in table.schema:
        if pa.types.is_floating(getattr(field.type, "value_type", pa.null())):
            if len(pc.unique(pc.list_value_length(table[field.name]))) > 1:
                raise ValueError(f"the lists in column {quote_name(field.name)} differ in length")
            return pc.list_flatten(table[field.name]).to_numpy().reshape(len(table), -1), images, []
    columns = [f.name for f in table.schema if pa.types.is_floating(f.type) and f.name not in named]
    if not columns:
        raise ValueError("it has no columns of floats")
    return np.column_stack([table[name].to_numpy() for name in columns]), images, columns
