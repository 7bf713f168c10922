"""One module per layout. Its `read_listing(path, options)` returns None for other layouts."""

import os
from dataclasses import replace

from coteach.config.validation import parse_list
from coteach.data import boxes
from coteach.data.groups import assign_groups
from coteach.data.labels import interpret_labels, order_classes
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers import animal10n, clothing1m, download, table, webdataset
from coteach.data.sources import add_extent, archives
from coteach.data.sources.paths import DataPath
from coteach.data.sources.store import get_store
from coteach.data.tags import has_several_tags, interpret_tags
from coteach.data.walk import Entry, is_hidden_name, list_entries
from coteach.errors import CoteachError, UsageError, format_parameter

READERS = [boxes.read_listing, table.read_listing, clothing1m.read_listing, animal10n.read_listing]


def read_listing(path: DataPath, options: ReadOptions) -> Listing:
    listing, is_multi_label = _read_layout(path, options), options.multi_label
    if options.need_labels and (
        has_several_tags(listing) if is_multi_label is None else is_multi_label
    ):
        if options.class_order or options.classes:
            raise UsageError(
                f"{format_parameter('class_order')} and {format_parameter('classes')} are for "
                "data with one class for each image, and this has several tags"
            )
        listing = interpret_tags(listing, bool(options.case_sensitive))
    else:
        listing = interpret_labels(listing, options.case_sensitive)
    if options.class_order and options.need_labels:
        listing = order_classes(listing, parse_list(options.class_order))
    if options.classes:
        listing = replace(listing, declared_classes=parse_list(options.classes))
    return assign_groups(_add_extents(listing), options)


def _add_extents(listing: Listing) -> Listing:
    if not listing.has_images or not get_store().archives.has_indexes():
        return listing
    sources = list(map(add_extent, listing.rows.sources))
    return replace(listing, rows=replace(listing.rows, sources=sources))


def _read_layout(path: DataPath, options: ReadOptions) -> Listing:
    if listing := webdataset.read_listing(path.absolute(), options):
        return listing
    if not path.exists():
        raise CoteachError(f"{path} does not exist")
    if path.name.lower().endswith(archives.COMPRESSED_SUFFIXES) and path.is_file():
        raise CoteachError(
            f"{path} cannot be read in place; extract it, or convert it to .zip or plain .tar"
        )
    for candidate in (path, *_find_wrapped_directory(path)):
        for read in READERS:
            if listing := read(candidate.absolute(), options):
                return listing
    if not path.is_dir():
        raise CoteachError(
            f"{path} is neither a directory nor a CSV, TSV, Excel, JSON Lines or Parquet table, "
            "nor a file of COCO, YOLO, Label Studio or CVAT"
        )
    return download.read_directory(path.absolute(), options)


def _find_wrapped_directory(path: DataPath) -> list[DataPath]:
    """Return the one directory inside `path`, as unzipping leaves it."""
    entries = list_entries(path) if path.is_dir() else []
    inside = [path / e.name for e in entries if not is_hidden_name(e.name) and _is_directory(e)]
    return inside if len(inside) == 1 else []


def _is_directory(entry: Entry) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
