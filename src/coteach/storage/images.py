"""`images.parquet`: the name, digest and given label of every image in a run's data."""

import itertools
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coteach.data.listing import Listing, Rows
from coteach.decisions.images import ImageIndex
from coteach.errors import CoteachError
from coteach.files import write_atomically

SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "digest": pa.binary(),  # empty for a file that could not be read
        "label": pa.string(),
        "seen": pa.bool_(),  # trained on, or a leak of an image that was
        "group": pa.string(),  # of a training image
        "reviewed": pa.bool_(),  # whether the data marks its label so
    }
)


@dataclass(frozen=True)
class RunImages:
    index: ImageIndex
    is_seen: list[bool]
    groups: list[str]

    @classmethod
    def from_listing(cls, listing: Listing, seen_digests: Collection[bytes]) -> Self:
        """`listing` has the data's own labels, before any decision."""
        return cls(
            ImageIndex.from_listing(listing),
            [digest in seen_digests for digest in listing.rows.digests],
            [row.group if row.split == "train" else "" for row in listing.rows],
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """`storage.migrations.images.read_run_images` reads those of a run of any format."""
        try:
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            column, *other_columns = json.loads(table.schema.metadata[b"columns"])
            if "reviewed" not in table.column_names:  # It is optional.
                table = table.append_column("reviewed", pa.repeat(False, len(table)))
            names, digests, labels, is_seen, groups, reviewed = (
                table.cast(SCHEMA).to_pydict().values()
            )
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise CoteachError(f"{path} is {'damaged' if path.exists() else 'missing'}") from error
        index = ImageIndex(names, digests, labels, reviewed, column, tuple(other_columns))
        return cls(index, is_seen, groups)

    def write(self, path: Path) -> None:
        index = self.index
        metadata = {"columns": json.dumps([index.column, *index.other_columns])}
        table = pa.table(
            [index.names, index.digests, index.labels, self.is_seen, self.groups, index.reviewed],
            SCHEMA.with_metadata(metadata),
        )
        with write_atomically(path) as temporary_path:
            pq.write_table(table, temporary_path, write_page_checksum=True)

    def find_leaks(self, rows: Rows) -> np.ndarray:
        """Whether training has seen each of `rows`, or a member of its group."""
        digests = set(itertools.compress(self.index.digests, self.is_seen))
        groups = set(itertools.compress(self.groups, self.is_seen)) - {""}
        return np.array([row.digest in digests or row.group in groups for row in rows], bool)
