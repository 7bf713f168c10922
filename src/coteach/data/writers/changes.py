"""The changes that a writer applies."""

from collections.abc import Mapping
from typing import NamedTuple


class Change(NamedTuple):
    label: str  # empty: leave the image out
    source: str  # reviewed, model-labelled, renamed, duplicate or leak
    unknown_tags: frozenset[str] = frozenset()  # whose one-hot cells stay empty


Changes = Mapping[str, Change]
