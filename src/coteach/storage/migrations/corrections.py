"""The rows of `corrections.csv` in a run from before projects had a log."""

import contextlib
import json
from pathlib import Path

from msgspec import structs

from coteach.decisions.decision import SPOT_CHECK, Decision
from coteach.decisions.images import ImageIndex
from coteach.errors import CoteachError
from coteach.storage.migrations.history import find_withdrawn
from coteach.storage.migrations.images import is_placeholder, map_stored_digests
from coteach.storage.record import Record

SPOT_CHECK_FILE = "spot-check.json"


def migrate_rows(
    directory: Path, record: Record, images: ImageIndex, rows: list[Decision]
) -> list[Decision]:
    """`images` is that of `read_run_images`."""
    if record.decisions:
        return rows
    digests, sample_size = map_stored_digests(directory, images), _read_sample_size(directory)
    outdated = set(record.data.outdated_decisions)
    renamed = {row.renamed_class for row in rows}

    def migrate_row(row: Decision) -> Decision:
        digest = b"" if is_placeholder(row.digest, row.image) else row.digest
        row = structs.replace(row, digest=digests.get(digest, digest))
        if row.source == SPOT_CHECK:
            row = structs.replace(row, sample_size=sample_size)
        if row.renamed_class or (index := images.find_copy(row)) is None:
            return row
        row = structs.replace(row, was_reviewed=images.reviewed[index])
        given = images.labels[index]
        if row.image in outdated or row.answered in {"", *renamed} or given == row.label:
            return row
        # Format 2 carried a row's label through a rename of the data's classes, but not these.
        shown = given if row.shown == row.answered else row.shown
        return structs.replace(row, answered=given, shown=shown)

    withdrawn = set()
    with contextlib.suppress(CoteachError):  # The run reports a history that cannot be read.
        withdrawn = find_withdrawn({row.digest for row in rows})
    return [migrate_row(row) for row in rows if (row.digest, row.time) not in withdrawn]


def _read_sample_size(directory: Path) -> int:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((directory / SPOT_CHECK_FILE).read_bytes())["size"])
    return 0
