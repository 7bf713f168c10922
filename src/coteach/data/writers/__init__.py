"""A data set rewritten with other labels."""

import json
from collections.abc import Mapping
from pathlib import Path

from coteach.data.boxes import LAYOUTS as BOX_LAYOUTS
from coteach.data.listing import Listing, ReadOptions
from coteach.data.safe_csv import format_csv
from coteach.data.sources.paths import is_inside
from coteach.data.tags import parse_tags
from coteach.data.writers.boxes import write_boxes
from coteach.data.writers.changes import Change, Changes
from coteach.data.writers.directories import write_directories
from coteach.data.writers.table import write_table
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file


def write_dataset(
    listing: Listing,
    options: ReadOptions,
    changes: Changes,
    out: Path,
    copy: bool,
    renames: Mapping[str, str] | None = None,
) -> None:
    """`renames` maps old class names to new ones. It applies to votes, which `changes` do not."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CoteachError(f"{out} already exists; choose another {format_parameter('out')}")
    if is_inside(out.resolve(), listing.path.resolve()):
        raise CoteachError(
            f"{format_parameter('out', str(out))} would write into the data; "
            "choose a path outside it"
        )
    if listing.layout == "table":
        write_table(listing, options, changes, out, renames or {})
    elif listing.is_multi_label:
        _write_tag_table(listing, changes, out)
    elif listing.layout in BOX_LAYOUTS:
        write_boxes(listing, options, changes, out, copy)
    else:
        write_directories(listing, changes, out, copy)


def _write_tag_table(listing: Listing, changes: Changes, out: Path) -> None:
    """Boxes and directories cannot hold a new tag."""
    if out.suffix != ".csv":
        raise CoteachError(
            f"these tags become a table, so {format_parameter('out')} must end in .csv"
        )
    by_path = {
        row.source.path: changes.get(row.name, Change(row.label, "given"))
        for row in listing.rows
        if row.label and not row.problem
    }
    splits = dict(
        zip((source.path for source in listing.rows.sources), listing.rows.splits, strict=True)
    )
    rows = (
        [
            path,
            json.dumps(parse_tags(change.label), ensure_ascii=False),
            splits[path],
            change.source,
        ]
        for path, change in by_path.items()
        if change.label
    )
    write_file(out, format_csv(["image", "label", "split", "label_source"], rows))
