"""A directory as it was published: class directories, Parquet shards, or a table for each split."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from coteach.data import boxes, columns, tables
from coteach.data.boxes import cvat
from coteach.data.listing import Listing, ReadOptions, Rows, check_row_count
from coteach.data.readers import directories, webdataset
from coteach.data.readers.hints import (
    find_split_tables,
    find_table_split,
    has_no_classes,
    suggest_other_input,
    suggest_table,
)
from coteach.data.readers.table import build_listing, disambiguate_names, open_table
from coteach.data.safe_csv import unescape_formula
from coteach.data.sources.paths import DataPath, join_path
from coteach.data.sources.store import get_store
from coteach.data.tables.base import SOURCE_COLUMN
from coteach.data.walk import Tree, add_archive_contents, walk_directory
from coteach.errors import CoteachError, StorageError, format_names, format_parameter
from coteach.progress import logger
from coteach.shell import join_command

MAX_PREVIEW_IMAGES = 3
MIN_ANNOTATED_SHARE = 0.2  # of the images. Fewer boxes may be extras of a classification set.


def read_directory(path: DataPath, options: ReadOptions) -> Listing:
    tree = walk_directory(path)
    shards = [
        name
        for name in tree.tables
        if PurePosixPath(name).suffix.lower() in tables.PARQUET_SUFFIXES
    ]
    if shards and not tree.has_nested_images():
        return _read_shards(path, shards, options)
    if _is_in_archives(tree):
        _load_indexes(path, tree, options)
        if found := webdataset.read_shards(path, path, tree.archives, options):
            return found
        tree = add_archive_contents(path, tree)
    if not tree.images:
        raise CoteachError(f"found no images in {path}{suggest_table(path, tree)}")
    uses_annotations = options.need_labels and not options.class_depth
    annotated, is_sparse = (
        _read_annotations(path, tree, options) if uses_annotations else (None, False)
    )
    if annotated and not is_sparse:
        return annotated
    listing = directories.build_listing(
        path, tree, options.class_depth or (None if options.need_labels else 1)
    )
    if uses_annotations and has_no_classes(listing, tree):
        if annotated:
            return annotated
        if by_split := find_split_tables(tree):
            return _read_tables(path, "a table for each split", by_split, options)
        if hint := suggest_table(path, tree) or suggest_other_input(listing, tree):
            raise CoteachError(f"{path} has no class directories{hint}")
    if annotated:
        logger.warning(
            f"{path} is read as class directories, because few images have {annotated.layout}."
        )
    for name in ("group_column", "annotator_column", "weight_column"):
        if column := getattr(options, name):
            hint = f"; for groups in file names, pass {format_parameter('group_pattern')}"
            raise CoteachError(
                f"{format_parameter(name, column)} needs a table, and {path} is a directory"
                + hint * (name == "group_column")
            )
    return (
        _mark_reviewed(listing, path / columns.CHANGES_TABLE)
        if columns.CHANGES_TABLE in tree.tables
        else listing
    )


def _is_in_archives(tree: Tree) -> bool:
    """Archives beside images count as backups, unless those are a few top-level previews."""
    return (
        bool(tree.archives)
        and not tree.has_nested_images()
        and len(tree.images) <= MAX_PREVIEW_IMAGES
    )


def _load_indexes(path: DataPath, tree: Tree, options: ReadOptions) -> None:
    paths = (str(join_path(path, name)) for name in tree.archives)
    get_store().archives.load_indexes(paths, options.map_slices)


def add_data_archives(path: DataPath, tree: Tree) -> Tree:
    """Return the tree with the contents of its archives, if those hold the data."""
    return add_archive_contents(path, tree) if _is_in_archives(tree) else tree


def _read_annotations(
    path: DataPath, tree: Tree, options: ReadOptions
) -> tuple[Listing | None, bool]:
    """Return what annotation files define, and whether they cover too few images to outrank
    directory names."""
    sparse_listing = None
    has_configuration = any(name.endswith((".yaml", ".yml")) for name in tree.annotations)
    for listing in boxes.read_directory(path, options, tree):
        image_count = len({source.path for source in listing.rows.sources} - {""})
        if image_count >= MIN_ANNOTATED_SHARE * len(tree.list_usable_images()) or (
            listing.layout == boxes.YOLO and has_configuration
        ):
            return listing, False
        sparse_listing = sparse_listing or listing
    if not sparse_listing and (export := cvat.find_export(path, tree)):
        return build_listing(open_table(export, options), options), False
    return sparse_listing, True


def _mark_reviewed(listing: Listing, path: DataPath) -> Listing:
    """`relabel` lists the images that a person labelled, beside the directories that it writes."""
    try:
        table, rows = open_table(path, ReadOptions()), listing.rows
        origins = zip(table.read_cells("image"), table.read_cells(SOURCE_COLUMN), strict=True)
        names = {unescape_formula(name) for name, origin in origins if origin == "reviewed"}
        reviewed = [row.label if row.name in names else "" for row in rows]
        return replace(listing, rows=replace(rows, reviewed=reviewed))
    except StorageError:
        raise
    except ValueError:  # Some other table of that name.
        return listing


def _read_shards(path: DataPath, shards: list[str], options: ReadOptions) -> Listing:
    by_shard = {name: find_table_split(name) for name in shards}
    training = [name for name, split in by_shard.items() if split == "train"]
    if len(configurations := sorted({PurePosixPath(name).parent for name in training})) > 1:
        raise CoteachError(
            f"{path} holds several data sets ({format_names(map(str, configurations))}); "
            "choose one: "
            + join_command(["coteach", "train", path / (configurations[0].parts or [""])[0]])
        )
    # Beside a training shard, one that names no split may be anything.
    default = "" if training else None
    return _read_tables(
        path, "Parquet shards", {n: s or default for n, s in by_shard.items()}, options
    )


def _read_tables(
    path: DataPath, layout: str, splits: Mapping[str, str | None], options: ReadOptions
) -> Listing:
    """A split of None leaves each row its own, and an empty one skips the table's rows."""
    listings: list[Listing] = []
    rows = Rows.collect([])
    for name, split in sorted(splits.items(), key=lambda item: item[1] not in ("train", None)):
        table = open_table(join_path(path, name), options)
        has_labels = not listings or columns.has_columns(table, listings[0].columns)
        listings.append(
            build_listing(
                table, replace(options, need_labels=options.need_labels and has_labels), split
            )
        )
        part = listings[-1].rows
        if split == "":
            part = replace(part, problems=[f"{name} names no split"] * len(part))
        rows += part
        check_row_count(len(rows), path)
    return replace(listings[0], layout=layout, path=path, rows=disambiguate_names(rows))
