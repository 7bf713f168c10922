"""A data set rewritten with other labels."""

from pathlib import Path

from coteach.data.boxes import LAYOUTS as BOX_LAYOUTS
from coteach.data.listing import Listing, ReadOptions
from coteach.data.sources import archives as archives
from coteach.data.sources import filesystem as filesystem
from coteach.data.sources.paths import DataPath as DataPath
from coteach.data.sources.paths import VirtualPath as VirtualPath
from coteach.data.sources.paths import get_relative_name as get_relative_name
from coteach.data.sources.paths import is_inside
from coteach.data.sources.paths import join_path as join_path
from coteach.data.sources.paths import normalise_path as normalise_path
from coteach.data.sources.paths import parse_path as parse_path
from coteach.data.sources.remote import map_requests as map_requests
from coteach.data.writers.boxes import write_boxes
from coteach.data.writers.changes import Changes
from coteach.data.writers.directories import write_directories
from coteach.data.writers.table import write_table
from coteach.errors import CoteachError, format_parameter
from coteach.shell import join_command as join_command
from coteach.urls import is_url as is_url


def write_dataset(
    listing: Listing, options: ReadOptions, changes: Changes, out: Path, copy: bool
) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CoteachError(f"{out} already exists; choose another {format_parameter('out')}")
    if is_inside(out.resolve(), listing.path.resolve()):
        raise CoteachError(
            f"{format_parameter('out', str(out))} would write into the data; "
            "choose a path outside it"
        )
    if listing.layout == "table":
        write_table(listing, options, changes, out)
    elif listing.layout in BOX_LAYOUTS:
        write_boxes(listing, options, changes, out, copy)
    else:
        write_directories(listing, changes, out, copy)
