"""The training images, with their given labels, on which a plan is made."""

from typing import NamedTuple, Self

import numpy as np

from coteach.data.dataset import DROPPED
from coteach.data.labels import normalise_label
from coteach.data.listing import Listing, Rows
from coteach.data.tags import parse_tags
from coteach.features.extraction import Features, extract_features
from coteach.features.frozen import FrozenBackbone

MAX_SAMPLE_SIZE = 10_000
TEST_SIZE, TEST_CLASS_COUNT = 1200, 50  # A test on held-out labels needs some twenty of each class.


class Sample(NamedTuple):
    """Distinct images in digest order, so that most of them stay as data is added. Labels are
    numbered in order of appearance."""

    rows: Rows
    labels: np.ndarray

    @classmethod
    def draw(cls, listing: Listing) -> Self:
        """Data with no labels gives its unlabelled images, as one class."""
        rows, classes, chosen = listing.rows, dict[str, int](), dict[bytes, tuple[int, int]]()
        has_labels = any(row.label for row in rows if row.split == "train")
        for index in sorted(range(len(rows)), key=rows.digests.__getitem__):
            row = rows[index]
            is_usable = row.digest and row.problem in ("", DROPPED)
            if row.split == "train" and (row.label or not has_labels) and is_usable:
                tags = parse_tags(row.label) if listing.is_multi_label else []
                label = tags[row.digest[-1] % len(tags)] if tags else row.label  # one, at random
                name = normalise_label(label, listing.case_sensitive)
                chosen.setdefault(row.digest, (index, classes.setdefault(name, len(classes))))
                if len(chosen) == MAX_SAMPLE_SIZE:
                    break
        labels = np.array([label for _, label in chosen.values()], int)
        return cls(rows.select(index for index, _ in chosen.values()), labels)

    @property
    def has_classes(self) -> bool:
        return len(set(self.labels)) > 1

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.rows.select(indices.tolist()), self.labels[indices])

    def select_test(self, size: int = TEST_SIZE) -> Self:
        """The first `size` images of few classes."""
        return self.select(np.flatnonzero(self.labels < TEST_CLASS_COUNT)[:size])

    def extract_features(
        self, backbone: FrozenBackbone, keep_tokens: bool = False
    ) -> tuple[Self, Features]:
        """The sample and its features, without the images that fail to decode."""
        features = extract_features(self.rows.sources, backbone, self.rows.digests, keep_tokens)
        readable = np.delete(np.arange(len(self.labels)), list(features.unreadable))
        return self.select(readable), Features(features.compact_rows(), {}, features.computed)


def list_digests(listing: Listing, split: str | None = None) -> set[bytes]:
    """The distinct images of `split`, or of every split, labelled or not."""
    rows = listing.rows
    pairs = zip(rows.digests, rows.splits, strict=True)
    return {digest for digest, name in pairs if digest and split in (None, name)}
