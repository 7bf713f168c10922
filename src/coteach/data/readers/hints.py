"""Detection of a download whose labels are in a table, and the command that reads that table."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from coteach.data import columns
from coteach.data.listing import Listing, ReadOptions
from coteach.data.masks import ANNOTATION_NAMES
from coteach.data.readers.table import build_listing, open_table
from coteach.data.sources.paths import DataPath, join_path
from coteach.data.splits import CONTAINER_NAMES, find_split, split_words
from coteach.data.tables.base import Table
from coteach.data.walk import Tree
from coteach.errors import CoteachError, StorageError
from coteach.shell import join_command

MAX_TRIED_TABLES = 5
MIN_AGREEMENT = 0.8  # of a column with the directory names, for those to be the classes


def has_no_classes(listing: Listing, tree: Tree) -> bool:
    """Return whether the directory names are not labels: `images` and `annotations`, or `part_1`
    and `part_2` where a table labels their images otherwise."""
    classes = set(listing.rows.labels) - {""}
    names = {name.lower() for name in classes}
    if len(classes) < 2 or (
        names & CONTAINER_NAMES and ANNOTATION_NAMES & set(split_words(" ".join(classes)))
    ):
        return True
    stems = {re.sub(r"\d+", "", name) for name in names}
    if len(stems) > 1 and not all(
        find_split(n) or CONTAINER_NAMES & set(split_words(n)) for n in classes
    ):
        return False
    by_source = dict(zip(listing.rows.sources, listing.rows.labels, strict=True))
    for _, table, located, _ in itertools.islice(_find_working_tables(listing.path, tree), 1):
        directory_names = [by_source.get(source) for source in located.rows.sources]
        for column in table.header:
            if _count_agreements(directory_names, table.read_cells(column)) > MIN_AGREEMENT * len(
                directory_names
            ):
                return False
        return True
    return False


def _count_agreements(first: Sequence[str | None], second: Sequence[str]) -> int:
    """Return the rows that agree under the best one-to-one renaming, found greedily."""
    total = 0
    used: set[tuple[int, str]] = set()
    for (a, b), count in Counter(zip(first, second, strict=True)).most_common():
        if a and not used & {(0, a), (1, b)}:
            total, used = total + count, used | {(0, a), (1, b)}
    return total


def suggest_other_input(listing: Listing, tree: Tree) -> str:
    for row in sorted(listing.rows, key=lambda row: row.split != "train"):
        if row.label.lower() in CONTAINER_NAMES:
            images = listing.path / row.name[: row.name.index(row.label)] / row.label
            return f"; if {row.label} holds them, use: {join_command(['coteach', 'train', images])}"
    names = [name for name in _list_label_tables(tree) if not name.endswith(".txt")]
    return f"; if {names[0]} holds the labels, pass it instead" if names else ""


def find_table_split(name: str) -> str | None:
    """Return the split in the file's name, or else in that of the nearest directory."""
    return next(filter(None, map(find_split, reversed(name.split("/")))), None)


def _list_label_tables(tree: Tree) -> list[str]:
    excluded = ("submission", "readme", "licen", columns.CHANGES_TABLE)
    return [name for name in tree.tables if not any(word in name.lower() for word in excluded)]


def find_split_tables(tree: Tree) -> dict[str, str]:
    """Return each table's split, if there is a training table and no split has two."""
    names = [name for name in _list_label_tables(tree) if find_table_split(name)]
    by_table = {name: str(find_table_split(name)) for name in names}
    splits = list(by_table.values())
    return by_table if "train" in splits and len(set(splits)) == len(splits) else {}


def suggest_table(path: DataPath, tree: Tree) -> str:
    for name, _, _, flags in _find_working_tables(path, tree):
        return f"; pass its table instead: {join_command(['coteach', 'train', name, *flags])}"
    return ""


def _find_working_tables(
    path: DataPath, tree: Tree
) -> Iterator[tuple[str, Table, Listing, list[str]]]:
    """Find the tables that give labelled images, likeliest first, each with its required flags."""

    def rank_table(name: str) -> tuple[bool, bool, int]:
        return find_table_split(name) != "train", name.endswith(".txt"), name.count("/")

    for name in sorted(_list_label_tables(tree), key=rank_table)[:MAX_TRIED_TABLES]:
        try:
            table = open_table(join_path(path, name), ReadOptions())
            located = build_listing(table, ReadOptions(need_labels=False))
        except StorageError:
            raise
        except CoteachError:
            continue
        taken = list(located.columns.values())
        others = [c for c in table.header if c and c not in taken]
        if others and 2 * located.rows.problems.count("") > len(located.rows):
            flags = []
            try:
                columns.find_label_columns(table, ReadOptions(), taken)
            except CoteachError:
                is_categorical = {
                    c: 1 < len(set(table.read_cells(c))) <= len(located.rows) // 2 for c in others
                }
                flags = ["--label-column", max(others, key=is_categorical.__getitem__)]
            yield str(path / name), table, located, flags
