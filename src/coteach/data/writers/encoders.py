"""A new label, or a new list of tags, as a value like the others in its column."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from coteach.data.writers.table_edits import LabelEncoder
from coteach.data.writers.tag_edits import build_tag_encoder


def build_encoder(values: Sequence[Any], is_one_hot: bool) -> Callable[[str | list[str]], Any]:
    labels = LabelEncoder(values, is_one_hot)
    get_tag_encoder = functools.cache(lambda: build_tag_encoder(values))
    return lambda cell: (
        labels.encode_label(cell) if isinstance(cell, str) else get_tag_encoder()(cell)
    )
