"""A split's tags as an indicator matrix."""

from typing import NamedTuple

import numpy as np

from coteach.data.dataset import Dataset
from coteach.data.labels import ClassMatcher
from coteach.data.tags import parse_tags

UNKNOWN = -1


class TagMatrix(NamedTuple):
    """Both are (images, `Dataset.tags`)."""

    given: np.ndarray  # 1, 0 or UNKNOWN
    is_trusted: np.ndarray


def encode_tags(dataset: Dataset, split: str) -> TagMatrix:
    samples, listing, matcher = dataset.splits[split], dataset.listing, ClassMatcher(dataset.tags)
    indices = {tag: index for index, tag in enumerate(dataset.tags)}

    def find_columns(tags: list[str] | frozenset[str]) -> list[int]:
        names = (tag if tag in indices else matcher.find_class(tag) for tag in tags)
        return [indices[name] for name in names if name]

    by_label = np.zeros((len(dataset.classes) + 1, len(dataset.tags)), np.int8)
    by_label[-1] = UNKNOWN
    for index, label in enumerate(dataset.classes):
        by_label[index, find_columns(parse_tags(label))] = 1
    given = by_label[samples.labels]
    is_trusted = np.repeat(samples.trusted[:, None], len(dataset.tags), 1)
    for row, name in enumerate(
        samples.names if listing.unknown_tags or listing.reviewed_tags else ()
    ):
        is_trusted[row, find_columns(listing.reviewed_tags.get(name, []))] = True
        unknown = find_columns(listing.unknown_tags.get(name, []))
        given[row, unknown] = np.where(is_trusted[row, unknown], given[row, unknown], UNKNOWN)
    return TagMatrix(given, is_trusted)
