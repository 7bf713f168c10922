"""The images of a run of any format, with the digests that a new run would give them."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from coteach.cache import KEY_BYTES, compute_digest
from coteach.config.loading import load_settings
from coteach.data.digests import add_digests
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers import read_listing
from coteach.decisions.images import ImageIndex, compute_row_digests
from coteach.errors import CoteachError
from coteach.storage import schema
from coteach.storage.findings import Findings
from coteach.storage.images import RunImages
from coteach.storage.locations import find_run_log_path
from coteach.storage.record import Record

MIN_SHARED_NAMES = 0.9  # for other data to be taken for that of a format-1 run
_FORMAT_2_PLACEHOLDER = bytes(KEY_BYTES)  # followed by the image's name


def read_run_images(directory: Path, record: Record, nearby: Listing | None = None) -> RunImages:
    """`nearby` may be the run's data, moved. It is used only for a run without digests."""
    path = directory / schema.IMAGES
    if not record.data.has_digests and not path.exists():
        listing, images = _rebuild_format_1(directory, record, nearby)
        if listing:  # Later changes to the data must not alter what its names mean.
            with contextlib.suppress(OSError):
                images.write(path)
        return images
    images = RunImages.read(path)
    if record.decisions:
        return images
    index = images.index
    # Format 2 did not record which labels the data marked as reviewed, so any may have been.
    is_markable = not index.column or "label_source" in index.other_columns
    reviewed = [is_markable] * len(index.names)
    digests = _migrate_digests(directory, record, index)
    return replace(images, index=replace(index, digests=digests, reviewed=reviewed))


def map_stored_digests(directory: Path, images: ImageIndex) -> dict[bytes, bytes]:
    """Maps the digests that an earlier format stored to those in `images`, where they differ."""
    if not (path := directory / schema.IMAGES).exists():
        return {}
    pairs = zip(RunImages.read(path).index.digests, images.digests, strict=True)
    return {old: new for old, new in pairs if old != new}


def is_placeholder(digest: bytes, name: str) -> bool:
    """Whether `digest` stands for an image of a format-1 run whose content is not known."""
    return digest == _compute_placeholder(name)


def _compute_placeholder(name: str) -> bytes:
    return compute_digest(_FORMAT_2_PLACEHOLDER + name.encode())


def _migrate_digests(directory: Path, record: Record, index: ImageIndex) -> list[bytes]:
    if not record.data.has_images and "image" in record.data.columns:
        # Format 2 identified a row without an image by an absolute path.
        project = find_run_log_path(directory, record).parent
        return compute_row_digests(record.data.path, index.names, project)
    return [
        compute_digest(digest) if digest.startswith(_FORMAT_2_PLACEHOLDER) else digest
        for digest in index.digests
    ]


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
    index = ImageIndex([], [], [], [], record.data.columns.get("label", ""))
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
    values = [digests.get(name, _compute_placeholder(name)) for name in names]
    index = replace(
        index,
        names=names,
        digests=values,
        labels=list(labels.values()),
        reviewed=[False] * len(names),
    )
    return listing, RunImages(index, [name in trained for name in names], [""] * len(names))


def _find_format_1_data(
    record: Record, names: Collection[str], nearby: Listing | None
) -> Listing | None:
    with contextlib.suppress(CoteachError):
        options = ReadOptions.from_settings(load_settings(**record.settings))
        return add_digests(read_listing(Path(record.data.path), options))[0]
    shared_count = len(set(nearby.rows.names).intersection(names)) if nearby else 0
    return nearby if shared_count > MIN_SHARED_NAMES * len(names) else None
