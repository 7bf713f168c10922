"""A data set rewritten with other labels."""

from collections.abc import Mapping
from pathlib import Path

from coteach.data.boxes import LAYOUTS as BOX_LAYOUTS
from coteach.data.listing import Listing, ReadOptions
from coteach.data.sources.paths import is_inside
from coteach.data.writers.boxes import write_boxes
from coteach.data.writers.changes import Changes
from coteach.data.writers.directories import write_directories
from coteach.data.writers.table import write_table
from coteach.errors import CoteachError, format_parameter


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
    elif listing.layout in BOX_LAYOUTS:
        write_boxes(listing, options, changes, out, copy)
    else:
        write_directories(listing, changes, out, copy)
