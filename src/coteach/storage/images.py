"""`images.parquet`: the name, digest and given label of every image in a run's data."""

import contextlib
import itertools
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coteach.config.loading import load_settings
from coteach.data.decisions import UNKNOWN_DIGEST, ImageIndex
from coteach.data.digests import add_digests
from coteach.data.listing import Listing, ReadOptions, Rows
from coteach.data.readers import read_listing
from coteach.errors import CoteachError
from coteach.files import write_atomically
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.record import Record

MIN_SHARED_NAMES = 0.9  # for other data to be taken for that of a format-1 run

SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "digest": pa.binary(),  # empty for a file that could not be read
        "label": pa.string(),
        "seen": pa.bool_(),  # trained on, or a leak of an image that was
        "group": pa.string(),  # of a training image
    }
)


@dataclass(frozen=True)
class RunImages:
    index: ImageIndex
    is_seen: list[bool]
    groups: list[str]

    @classmethod
    def from_listing(cls, listing: Listing, seen_digests: Collection[bytes]) -> Self:
        return cls(
            ImageIndex.from_listing(listing),
            [digest in seen_digests for digest in listing.rows.digests],
            [row.group if row.split == "train" else "" for row in listing.rows],
        )

    @classmethod
    def read(cls, directory: Path, record: Record, nearby: Listing | None = None) -> "RunImages":
        """`nearby` may be the run's data, moved. It is used only for a run without digests."""
        path = directory / schema.IMAGES
        if not record.data.has_digests and not path.exists():
            listing, images = _rebuild_format_1(directory, record, nearby)
            if listing:  # Later changes to the data must not alter what its names mean.
                with contextlib.suppress(OSError):
                    images.write(path)
            return images
        try:
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            columns = json.loads(table.schema.metadata[b"columns"])
            names, digests, labels, is_seen, groups = table.cast(SCHEMA).to_pydict().values()
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise CoteachError(f"{path} is {'damaged' if path.exists() else 'missing'}") from error
        return cls(
            ImageIndex(names, digests, labels, columns[0], tuple(columns[1:])), is_seen, groups
        )

    def write(self, path: Path) -> None:
        index = self.index
        metadata = {"columns": json.dumps([index.column, *index.other_columns])}
        table = pa.table(
            [index.names, index.digests, index.labels, self.is_seen, self.groups],
            SCHEMA.with_metadata(metadata),
        )
        with write_atomically(path) as temporary_path:
            pq.write_table(table, temporary_path, write_page_checksum=True)

    def find_leaks(self, rows: Rows) -> np.ndarray:
        """Whether training has seen each of `rows`, or a member of its group."""
        digests = set(itertools.compress(self.index.digests, self.is_seen))
        groups = set(itertools.compress(self.groups, self.is_seen)) - {""}
        return np.array([row.digest in digests or row.group in groups for row in rows], bool)


def _rebuild_format_1(
    directory: Path, record: Record, nearby: Listing | None
) -> tuple[Listing | None, RunImages]:
    """Format 1 stored no digests, so they come from the files that its names mean today."""
    labels: dict[str, str] = {}
    if (directory / schema.SAMPLES).exists():
        findings = Findings.read(directory, record.classes)
        labels = dict(
            zip(
                findings.table["image"].to_pylist(),
                findings.get_class_names("original"),
                strict=True,
            )
        )
    digests: dict[str, bytes] = {}
    trained = set(labels)
    index = ImageIndex([], [], [], record.data.columns.get("label", ""))
    if listing := _find_format_1_data(record, labels.keys(), nearby):
        index = ImageIndex.from_listing(listing)
        # A file that has changed since may be another image, unless the data was copied whole.
        finished = (directory / schema.RECORD).stat().st_mtime
        rows = [row for row in listing.rows if row.digest]
        unchanged = [row for row in rows if os.stat(row.source.path).st_ctime <= finished]
        is_copy = not unchanged and trained <= {row.name for row in rows}
        digests = {row.name: row.digest for row in (rows if is_copy else unchanged)}
        labels = dict(zip(listing.rows.names, listing.rows.labels, strict=True)) | labels
        trained = trained or {row.name for row in listing.rows if row.split == "train"}
    names = list(labels)
    values = [digests.get(name, UNKNOWN_DIGEST + name.encode()) for name in names]
    index = replace(index, names=names, digests=values, labels=list(labels.values()))
    return listing, RunImages(index, [name in trained for name in names], [""] * len(names))


def _find_format_1_data(
    record: Record, names: Collection[str], nearby: Listing | None
) -> Listing | None:
    with contextlib.suppress(CoteachError):
        options = ReadOptions.from_settings(load_settings(**record.settings))
        return add_digests(read_listing(Path(record.data.path), options))[0]
    shared_count = len(set(nearby.rows.names).intersection(names)) if nearby else 0
    return nearby if shared_count > MIN_SHARED_NAMES * len(names) else None
