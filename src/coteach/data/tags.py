"""Several tags for each image. An image's label is then the text of its set of tags."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from coteach.data.labels import find_tag_lists, is_missing_label, normalise_label, parse_label_cell
from coteach.data.listing import Listing

NO_TAGS = "(no tags)"
_BOX_SUFFIX = re.compile(r"#box\d+$")


def format_tags(tags: Iterable[str]) -> str:
    ordered = sorted(set(tags))
    is_ambiguous = any(";" in tag or tag[0] == "[" or tag == NO_TAGS for tag in ordered)
    return (
        json.dumps(ordered, ensure_ascii=False) if is_ambiguous else "; ".join(ordered) or NO_TAGS
    )


def parse_tags(label: str) -> list[str]:
    """The inverse of `format_tags`, which also takes what a person types."""
    if label == NO_TAGS:
        return []
    return split_cell(label, None if is_list(label) else ";")


def is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] in {"[]", "{}"}


def split_cell(cell: str, separator: str | None) -> list[str]:
    parts = cell.split(separator) if separator and not is_list(cell) else parse_label_cell(cell)
    return [tag for part in parts if (tag := part.strip()) and not is_missing_label(tag)]


def find_separator(cells: Collection[str], may_use_spaces: bool) -> str | None:
    """None if the cells are lists or single tags. Unless it is evident, a space separates tags only
    if `may_use_spaces` and some word of a cell is also a cell."""
    if any(map(is_list, cells)):
        return None
    text = "".join(cells)
    if separator := next((mark for mark in ";|," if mark in text), None):
        return separator
    has_lone_word = any(word in cells for cell in cells if " " in cell for word in cell.split())
    return " " if find_tag_lists(cells) or (may_use_spaces and has_lone_word) else None


def has_several_tags(listing: Listing) -> bool:
    """Whether a table's cells leave no doubt."""
    meanings = [parse_label_cell(cell) for cell in set(listing.rows.labels)]
    single = {tags[0] for tags in meanings if tags}
    is_table = "label" in listing.columns or "one-hot" in listing.columns
    return is_table and (any(len(tags) > 1 for tags in meanings) or bool(find_tag_lists(single)))


def interpret_tags(listing: Listing, case_sensitive: bool) -> Listing:
    """Gives every row of an image that image's whole set. Annotators vote on each tag, and a tie
    keeps it. A split that has no tag at all stays unlabelled."""
    rows = listing.rows
    if any(source.box for source in rows.sources):
        # A box that is unusable as a crop still says that its class is in the image.
        rows = replace(
            rows,
            names=[_BOX_SUFFIX.sub("", name) for name in rows.names],
            sources=[source._replace(box="") for source in rows.sources],
            problems=[
                "" if s.path else p for s, p in zip(rows.sources, rows.problems, strict=True)
            ],
        )
    cells, keys = set(rows.labels), list(zip(rows.names, rows.splits, strict=True))
    separator = (
        find_separator(cells, len(set(keys)) == len(keys)) if "label" in listing.columns else None
    )
    parsed = {cell: split_cell(cell, separator) for cell in {*cells, *rows.reviewed}}
    spellings = _choose_spellings((t for cell in rows.labels for t in parsed[cell]), case_sensitive)
    votes: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for key, cell, annotator in zip(keys, rows.labels, rows.annotators, strict=True):
        if tags := parsed[cell]:
            votes[key][annotator].update(spellings[tag] for tag in tags)

    def combine_votes(sets: Collection[set[str]]) -> str:
        counts = Counter(tag for tags in sets for tag in tags)
        return format_tags(tag for tag, count in counts.items() if 2 * count >= len(sets))

    labelled_splits = {split for _, split in votes}
    labels = [combine_votes(votes[k].values()) if k[1] in labelled_splits else "" for k in keys]
    reviewed = [label if cell else "" for label, cell in zip(labels, rows.reviewed, strict=True)]
    rows = replace(rows, labels=labels, reviewed=reviewed, annotators=[""] * len(rows))
    return replace(listing, rows=rows, case_sensitive=case_sensitive, is_multi_label=True)


def _choose_spellings(tags: Iterable[str], case_sensitive: bool) -> Mapping[str, str]:
    """Maps each spelling of a tag to its most frequent one."""
    ranked = [tag for tag, _ in Counter(tags).most_common()]
    chosen = {normalise_label(tag, case_sensitive): tag for tag in reversed(ranked)}
    return {tag: chosen[normalise_label(tag, case_sensitive)] for tag in ranked}
