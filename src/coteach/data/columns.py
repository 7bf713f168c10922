"""Which column of a table holds the images, and which the labels."""

import itertools
import json
import math
import re
import sys
import unicodedata

from coteach.data.listing import ReadOptions
from coteach.data.splits import find_split
from coteach.data.tables.base import OUTPUT_COLUMNS, Table, normalise_header
from coteach.errors import CoteachError, format_names, format_parameter, quote_name

IMAGE_NAMES = [
    *("image", "img", "file", "file_name", "filename", "path", "file_path", "filepath"),
    *("image_path", "image_name", "image_file", "photo"),
]
ID_NAMES = ["id", "image_id", "img_id"]
LABEL_NAMES = ["label", "labels", "class", "classes", "class_name", "category", "target", "choice"]
ANNOTATOR_NAMES = ["annotator", "annotator_id", "worker_id", "labeler", "labeller", "rater"]
SPLIT_NAMES = [
    "subset",
    "set",
    "data_set",
    "dataset",
    "partition",
    "usage",
    "phase",
    "stage",
    "fold",
]
SPLIT_FLAGS = {  # the splits for false and for true
    **dict.fromkeys(["is_valid", "is_val", "is_validation"], ("train", "val")),
    **dict.fromkeys(["is_train", "is_training", "is_training_image"], ("test", "train")),
    "is_test": ("train", "test"),
}
CHANGES_TABLE = "changes.csv"  # Beside relabelled class directories: the changed labels.
LOCATED = "coteach_file"  # In a saved frame: the file that each image cell meant.
_ONE_HOT = {
    "0": False,
    "0.0": False,
    "false": False,
    "": False,
    "1": True,
    "1.0": True,
    "true": True,
}
_BOX_COORDINATE = re.compile(
    r"(roi|b?box)?([xy](min|max|tl|br|[012]|c|cent(er|re))?|(c|cent(er|re))[xy]"
    r"|left|top|right|bottom|w|h|width|height)"
)


def get_known_column_names(options: ReadOptions) -> list[str]:
    given = [options.image_column, options.label_column, *options.default_columns.values()]
    return [*IMAGE_NAMES, *ID_NAMES, *LABEL_NAMES, "split", *filter(None, given)]


def find_column(table: Table, name: str) -> str:
    matches = [column for column in table.header if column == name] or table.find_columns([name])
    if len(matches) != 1:
        problem = "more than one" if matches else "no"
        raise CoteachError(
            f"{table.path} has {problem} column {quote_name(name)}; it has "
            f"{format_names(table.header)}"
        )
    return matches[0]


def find_image_column(table: Table, options: ReadOptions) -> str:
    if options.image_column:
        return find_column(table, options.image_column)
    matches = (
        find_default_columns(table, options, "image")
        or [column for column in table.header if table.holds_images(column)]
        or table.find_columns(IMAGE_NAMES)
        or table.find_columns(ID_NAMES)
    )
    return _require_one(table, matches, "image")


def find_optional_columns(table: Table, options: ReadOptions) -> dict[str, str]:
    """Return the group, annotator and weight columns that exist, by role."""
    given = {
        "group": options.group_column,
        "annotator": options.annotator_column,
        "weight": options.weight_column,
    }
    usual = {
        "group": find_default_columns(table, options, "group"),
        "annotator": [c for c in table.find_columns(ANNOTATOR_NAMES) if c != options.label_column],
    }
    found = {role: columns[0] for role, columns in usual.items() if columns}
    return found | {role: find_column(table, name) for role, name in given.items() if name}


def read_weights(table: Table, column: str) -> list[str]:
    cells = table.read_cells(column)
    for cell in set(cells) - {""}:
        try:
            is_valid = 0 <= float(cell) < math.inf
        except ValueError:
            is_valid = False
        if not is_valid:
            raise CoteachError(
                f"column {quote_name(column)} must hold weights of at least 0, not "
                f"{quote_name(cell)}"
            )
    return cells


def find_label_columns(table: Table, options: ReadOptions, taken: list[str]) -> list[str]:
    """Return one column of labels, or several one-hot columns."""
    if options.label_column:
        return [find_column(table, options.label_column)]
    named = find_default_columns(table, options, "label") or table.find_columns(LABEL_NAMES)
    excluded = [*taken, *table.find_columns([*ID_NAMES, LOCATED, *OUTPUT_COLUMNS])]
    others = [column for column in table.header if column and column not in excluded]
    if named and (len(others) < 3 or not all(_is_binary(table, column) for column in others)):
        return [_require_one(table, named, "label")]
    one_hot = [column for column in others if _is_binary(table, column)]
    # Beside other columns, a few flags such as `is_valid` must not be taken for the classes.
    marks = zip(
        *([_ONE_HOT[cell.lower()] for cell in table.read_cells(c)] for c in one_hot), strict=True
    )
    # A column such as `target` may be one of the classes.
    if len(one_hot) > 1 and (
        (not named and (one_hot == others or options.multi_label))
        or all(sum(row) == 1 for row in marks)
    ):
        return one_hot
    return [_require_one(table, named or table.find_columns(["tags"]) or others, "label")]


def has_columns(table: Table, roles: dict[str, str]) -> bool:
    """Return whether `table` has the label columns that another table had."""
    names = [roles["label"]] if "label" in roles else roles.get("one-hot", "").split(", ")
    return bool(table.find_columns([*names, *LABEL_NAMES]))


def find_split_column(table: Table) -> str | None:
    """A column of another name than `split` counts only if it holds nothing but splits."""
    flags = [column for column in table.find_columns(SPLIT_FLAGS) if _is_binary(table, column)]
    others = (
        c
        for c in table.find_columns(SPLIT_NAMES)
        if all(map(find_split, set(table.read_cells(c)) - {""}))
    )
    return next(itertools.chain(table.find_columns(["split"]), flags, others), None)


def read_splits(table: Table, column: str) -> list[str]:
    cells = table.read_cells(column)
    if meanings := SPLIT_FLAGS.get(normalise_header(column)):
        return [meanings[_ONE_HOT[cell.lower()]] for cell in cells]
    splits = {cell: find_split(unicodedata.normalize("NFKC", cell)) or cell for cell in set(cells)}
    splits["clean_train"] = "clean_train"  # Clothing1M's, on which the paper never trains
    return [splits[cell] for cell in cells]


def check_not_boxes(table: Table, names: list[str]) -> None:
    """Several rows for one image are votes, unless each is a region of it."""
    keys = [re.sub(r"[\W_]", "", column.lower()) for column in table.header]
    coordinates = [key for key in keys if _BOX_COORDINATE.fullmatch(key)]
    if (len(coordinates) >= 4 or "bbox" in keys) and len(set(names)) < len(names):
        raise CoteachError(
            f"the rows of {table.path} are boxes, with several in one image; "
            "each image must have one class, so crop the boxes first"
        )


def _is_binary(table: Table, column: str) -> bool:
    return all(cell.lower() in _ONE_HOT for cell in table.read_cells(column))


def read_labels(table: Table, columns: list[str]) -> list[str]:
    if len(columns) == 1:
        return list(map(sys.intern, table.read_votes(columns[0])))
    marks = zip(*(table.read_cells(column) for column in columns), strict=True)
    tags = (
        [c for c, cell in zip(columns, row, strict=True) if _ONE_HOT[cell.lower()]] for row in marks
    )
    return [json.dumps(row, ensure_ascii=False) if len(row) > 1 else "".join(row) for row in tags]


def find_unknown_tags(
    table: Table, columns: list[str], names: list[str]
) -> dict[str, frozenset[str]]:
    """By image, the one-hot columns in which its cell is empty."""
    marks = zip(*(table.read_cells(column) for column in columns), strict=True)
    return {
        name: frozenset(c for c, cell in zip(columns, row, strict=True) if not cell)
        for name, row in zip(names, marks, strict=True)
        if not all(row)
    }


def find_default_columns(table: Table, options: ReadOptions, role: str) -> list[str]:
    return (
        table.find_columns([options.default_columns[role]])
        if role in options.default_columns
        else []
    )


def _require_one(table: Table, matches: list[str], role: str) -> str:
    if len(matches) != 1:
        raise CoteachError(
            f"cannot tell which column of {table.path} holds the {role}s; "
            f"set {format_parameter(f'{role}_column')} to one of {format_names(table.header)}"
        )
    return matches[0]
