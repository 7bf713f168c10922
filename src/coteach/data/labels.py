"""What a label cell or a directory name means: a class, no label, or several labels."""

import ast
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace
from decimal import Decimal

from coteach.data.listing import Listing
from coteach.errors import CoteachError, format_names, format_parameter, quote_name

MIN_CASE_PAIRS = 3  # of single letters. Two pairs could be y, Y, n and N.

_UNLABELLED = {"no_label", "no label", "nolabel", "unlabeled", "unlabelled"}
_UNLABELLED |= {"#n/a", "#div/0!", "#ref!", "#value!", "#name?", "#num!"}  # a failed formula
_MISSING_NUMBERS = {"nan", "na", "n/a", "<na>", "null", "none"}
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]\d\d)?")
_WHOLE_FLOAT = re.compile(r"^([+-]?\d+)\.0+$")
_TAG_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")


def normalise_label(text: str, case_sensitive: bool = False) -> str:
    """Return a key that ignores case, spacing, Unicode form and number format."""
    text = " ".join(text.split())
    if _NUMBER.fullmatch(text):
        text = unicodedata.normalize("NFKC", f"{Decimal(text):f}" if "e" in text.lower() else text)
        text = _WHOLE_FLOAT.sub(r"\1", text)
    return unicodedata.normalize("NFC", text if case_sensitive else text.casefold())


class ClassMatcher:
    """Finds the class that matches a label from another data set or table."""

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes = sorted(set(classes) - {""})
        self._exact = {normalise_label(name, True): name for name in self.classes}
        self._loose: dict[str, list[str]] = {}
        for name in self.classes:
            self._loose.setdefault(_make_loose_key(name), []).append(name)

    def find_class(self, label: str) -> str | None:
        """Case and leading zeros, which a spreadsheet strips, are ignored where one class fits."""
        candidates = self._loose.get(_make_loose_key(label), [])
        is_unique = len({normalise_label(name) for name in candidates}) == 1
        return self._exact.get(normalise_label(label, True), candidates[0] if is_unique else None)


def order_classes(listing: Listing, order: list[str]) -> Listing:
    parameter, labels = format_parameter("class_order"), set(listing.rows.labels) - {""}
    keys = {normalise_label(name, listing.case_sensitive) for name in order}
    if len(keys) < len(order):
        raise CoteachError(f"{parameter} names a class twice")
    if missing := [
        name for name in labels if normalise_label(name, listing.case_sensitive) not in keys
    ]:
        raise CoteachError(f"{parameter} leaves out {format_names(sorted(missing))}")
    return replace(listing, class_order=order, is_ordered=True)


def interpret_labels(listing: Listing, case_sensitive: bool | None) -> Listing:
    rows = listing.rows
    meanings = {cell: parse_label_cell(cell) for cell in set(rows.labels)}
    classes = {tags[0] for tags in meanings.values() if tags}
    several = [cell for cell, tags in meanings.items() if len(tags) > 1]
    if several and ("label" in listing.columns or "one-hot" in listing.columns):
        image = rows.names[rows.labels.index(cell := min(several))]
        raise CoteachError(
            f"{quote_name(image)} has several labels ({cell}), where each image must have one class"
        )
    unlabelled = set(filter(is_missing_label, classes))
    classes -= unlabelled
    non_numeric = {label for label in classes if not _NUMBER.fullmatch(label)}
    is_numeric = (
        len(classes - non_numeric) > 1 and {n.lower() for n in non_numeric} <= _MISSING_NUMBERS
    )
    missing = unlabelled | (non_numeric if is_numeric else set())
    labels = {
        cell: cell if len(tags) > 1 else "" if not tags or tags[0] in missing else tags[0]
        for cell, tags in meanings.items()
    }
    if case_sensitive is None:
        pairs = sum(len(c) == 1 and c != c.lower() and c.lower() in classes for c in classes)
        case_sensitive = pairs >= MIN_CASE_PAIRS
    rows = replace(rows, labels=[labels[cell] for cell in rows.labels])
    return replace(listing, rows=rows, case_sensitive=case_sensitive)


def is_missing_label(label: str) -> bool:
    return label.lower().strip("_") in _UNLABELLED


def _make_loose_key(label: str) -> str:
    key = normalise_label(label)
    return key.lstrip("0") or "0" if key.isdecimal() else key


def parse_label_cell(cell: str) -> list[str]:
    """Return the labels in `fern`, `["fern"]` or Label Studio's `{"choices": ["fern"]}`."""
    if cell[:1] + cell[-1:] not in {"[]", "{}"}:
        return [cell] if cell else []
    try:
        value = ast.literal_eval(re.sub(r"'\s+'", "', '", cell))  # NumPy prints no commas.
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell[1:-1].split(",") if "," in cell else [cell]
    value = value.get("choices") if isinstance(value, dict) else value
    return [str(item).strip() for item in value] if isinstance(value, list) else [cell]


def find_tag_lists(labels: Collection[str]) -> list[str]:
    """Return the labels that are several tags, such as `cat dog`, unlike `speed limit 20`."""
    tags = {label: frozenset(filter(None, _TAG_SEPARATOR.split(label))) for label in labels}
    compounds = [label for label in labels if len(tags[label]) > 1]
    combined = [label for label in compounds if all(tag in tags for tag in tags[label])]
    # One spaced name may be a coincidence, as `orange juice` is beside `orange` and `juice`.
    if 2 * len(combined) >= len(compounds) and (
        len(combined) > 1 or re.search("[,;|]", "".join(combined))
    ):
        return combined
    # Where no tag stands alone, the combinations outnumber the tags, and extend one another.
    tag_sets = set(tags.values())
    extended = [c for c in compounds if any(tags[c] - {tag} in tag_sets for tag in tags[c])]
    is_combinatorial = len(labels) > len(frozenset().union(*tag_sets))
    return extended if is_combinatorial and 2 * len(extended) > max(len(compounds), 2) else []
