"""A table with a row for each image or vote."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from coteach.data import columns, tables
from coteach.data.listing import Listing, ReadOptions, Row, Rows
from coteach.data.locate import Matches, locate_files
from coteach.data.sources import Source, read_bytes
from coteach.data.sources.paths import DataPath
from coteach.data.splits import SPLITS, find_split
from coteach.data.tables.base import OUTPUT_COLUMNS, SOURCE_COLUMN, Table
from coteach.data.tables.label_studio import AnnotationTable
from coteach.errors import (
    FILE_NOT_FOUND,
    CoteachError,
    UnreadableImageError,
    format_parameter,
    quote_name,
)


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    if path.is_dir() or path.suffix.lower() not in tables.SUFFIXES | tables.TOOL_SUFFIXES:
        return None
    return build_listing(open_table(path, options), options)


def open_table(path: DataPath, options: ReadOptions) -> Table:
    return tables.read_table(path, options.encoding, columns.get_known_column_names(options))


def build_listing(table: Table, options: ReadOptions, table_split: str | None = None) -> Listing:
    """Return a listing with one row for each row of the table, in order."""
    try:
        roles = {"image": columns.find_image_column(table, options)}
    except CoteachError:
        if options.need_images or options.image_column:
            raise
        roles = {}
    if split_column := columns.find_split_column(table):
        roles["split"] = split_column
    roles |= columns.find_optional_columns(table, options)
    names = table.read_cells(roles["image"]) if "image" in roles else [""] * table.count_rows()
    if not names:
        raise CoteachError(f"{table.path} has no rows")
    blanks = [""] * len(names)
    labels, order, reviewed, is_ordered, tie_breakers = blanks, [], blanks, False, {}
    groups, annotators = (
        table.read_cells(roles[r]) if r in roles else blanks for r in ("group", "annotator")
    )
    lacks_labels = options.classes and set(table.header) <= {*roles.values(), split_column}
    if options.need_labels and not lacks_labels:
        if not options.multi_label:
            columns.check_not_boxes(table, list(filter(None, names)))
        chosen = columns.find_label_columns(table, options, list(roles.values()))
        labels = columns.read_labels(table, chosen)
        order = chosen if len(chosen) > 1 else table.get_class_names(chosen[0])
        is_ordered = table.is_ordered(chosen[0])
        roles["one-hot" if len(chosen) > 1 else "label"] = ", ".join(chosen)
        if isinstance(table, AnnotationTable):
            tie_breakers = dict(zip(names, table.read_labels(chosen[0]), strict=True))
        if SOURCE_COLUMN in table.header:  # `relabel` wrote this table.
            labels, reviewed, annotators = _apply_resolutions(table, names, labels, annotators)
    splits = columns.read_splits(table, split_column) if split_column else blanks
    splits = [table_split] * len(names) if table_split else splits
    weights = columns.read_weights(table, roles["weight"]) if "weight" in roles else blanks
    image_column = roles.get("image", "")
    sources = table.get_sources()
    is_embedded = (image_column and table.find_embedded_rows(image_column)) or [
        bool(sources)
    ] * len(names)
    cells = table.read_cells(columns.LOCATED) if columns.LOCATED in table.header else names
    outside = [
        (c, s) for c, s, inside in zip(cells, splits, is_embedded, strict=True) if c and not inside
    ]
    files = {
        split: _locate_split(
            table, {cell for cell, other in outside if other == split}, split, options
        )
        for split in set(splits)
        if split.lower() in SPLITS or not split or not options.need_labels
    }

    has_images = (
        options.need_images or any(is_embedded) or any(any(m.values()) for m in files.values())
    )

    def iterate_rows() -> Iterator[Row]:
        path = str(table.path)
        for index, (name, split) in enumerate(zip(names, splits, strict=True)):
            source, problem = (
                sources[index] if sources else Source(path, index, column=image_column),
                "",
            )
            if split not in files:
                problem = f"its split {quote_name(split)} is not train, val or test"
            elif not has_images:
                source = Source(f"{path}#{name or index}")
            elif not is_embedded[index]:
                matches = files[split].get(cells[index], [])
                source = Source(matches[0] if len(matches) == 1 else "")
                if len(matches) != 1:
                    problem = f"could be any of {len(matches)} files" if matches else FILE_NOT_FOUND
            name, split = name or f"{table.path.name}#{index}", SPLITS.get(split.lower(), "train")
            yield Row(
                name,
                source,
                labels[index],
                split,
                groups[index],
                problem,
                reviewed[index],
                b"",
                annotators[index],
                weights[index],
            )

    rows = disambiguate_names(Rows.collect(iterate_rows()))
    return Listing(
        "table",
        table.path,
        rows,
        order,
        roles,
        table.header,
        is_ordered=is_ordered,
        has_images=has_images,
        tie_breakers=tie_breakers,
        unknown_tags=columns.find_unknown_tags(table, order, rows.names)
        if "one-hot" in roles
        else {},
    )


def _apply_resolutions(
    table: Table, names: list[str], labels: list[str], annotators: list[str]
) -> tuple[list[str], list[str], list[str]]:
    """Return the labels, reviewed labels and annotators of a table that `relabel` wrote."""
    sources, resolved, votes = map(table.read_optional_cells, OUTPUT_COLUMNS)
    labels, annotators, reviewed, seen = list(labels), list(annotators), [""] * len(names), set()
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        if source == "reviewed":
            reviewed[index] = resolved[index] or labels[index]
            labels[index] = votes[index] or labels[index]
        elif resolved[index] or votes[index]:  # The model's label is the image's only vote.
            labels[index] = "" if name in seen else resolved[index] or labels[index]
            annotators[index] = annotators[index] and source
            seen |= {name} - {""}
    return labels, reviewed, annotators


def _locate_split(table: Table, cells: set[str], split: str, options: ReadOptions) -> Matches:
    directory = options.image_directory
    directory = directory and directory.absolute()
    if directory and not directory.is_dir():
        raise CoteachError(
            f"{format_parameter('image_directory', str(directory))} is not a directory"
        )
    known_split = find_split(split or table.path.stem)
    return locate_files(
        cells, directory or table.path.parent, known_split, not directory, options.need_images
    )


def disambiguate_names(rows: Rows) -> Rows:
    """Rows with one name are votes on one image if their bytes are equal, and else get `#2`…"""
    names, sources = list(rows.names), list(rows.sources)
    variants: dict[str, dict[object, int]] = {
        n: {} for n, count in Counter(names).items() if count > 1
    }
    for index, (name, source) in enumerate(zip(rows.names, rows.sources, strict=True)):
        if name in variants and not rows.problems[index]:
            try:
                content = hashlib.sha256(read_bytes(source)).digest() if source.column else source
            except UnreadableImageError:
                content = b""
            first = variants[name].setdefault(content, index)
            if first == index and len(variants[name]) > 1:
                names[index] = f"{name}#{len(variants[name])}"
            names[index], sources[index] = names[first], sources[first]
    return replace(rows, names=names, sources=sources)
