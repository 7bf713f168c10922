"""An interpreted listing: one class map, one sample per image, and a reason for each skipped."""

import functools
import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from coteach.config import limits
from coteach.data.labels import ClassMatcher, normalise_label
from coteach.data.listing import Listing, Rows
from coteach.data.masks import MASK
from coteach.data.sources import Source, filesystem, stat_file
from coteach.data.tags import parse_tags
from coteach.data.walk import EXTRA_IMAGE, HIDDEN
from coteach.errors import CoteachError, UnreadableImageError, format_parameter, quote_name

UNLABELLED = -1
DROPPED = "dropped in review"

_GENERATED_SUFFIX = re.compile(r"#\d+$")  # It depends on the position of the row.


class Skipped(NamedTuple):
    image: str
    reason: str


@dataclass(frozen=True)
class Samples:
    rows: Rows  # one per image
    labels: np.ndarray  # class indices, or UNLABELLED
    votes: dict[int, list[int]]  # position: the labels it came with, if several or corrected
    annotations: Sequence[tuple[int, str, int]] = ()  # (position, annotator, label) of each vote

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def original(self) -> np.ndarray:
        """Return the labels before any correction."""
        labels = self.labels.copy()
        labels[list(self.votes)] = [_find_majority(row_votes) for row_votes in self.votes.values()]
        return labels

    @property
    def sources(self) -> list[Source]:
        return self.rows.sources

    @property
    def names(self) -> list[str]:
        return self.rows.names

    @property
    def trusted(self) -> np.ndarray:
        return np.fromiter(map(bool, self.rows.reviewed), bool, len(self))

    @property
    def weights(self) -> np.ndarray | None:
        cells = self.rows.weights
        return np.array([float(cell or 1) for cell in cells], np.float32) if any(cells) else None

    def get_group_ids(self) -> np.ndarray:
        return self.rows.get_group_ids()


@dataclass(frozen=True)
class Dataset:
    listing: Listing
    classes: list[str]
    unseen: list[str]  # only outside the training split; their indices follow those of `classes`
    splits: dict[str, Samples]  # train, val and test, each perhaps empty
    skipped: list[Skipped]
    merged: dict[str, list[str]] = field(default_factory=dict)  # class: its spellings
    # With several tags for each image: those of training. `classes` are then every split's sets.
    tags: list[str] = field(default_factory=list)

    @property
    def outputs(self) -> list[str]:
        """The names of a model's outputs."""
        return self.tags if self.listing.is_multi_label else self.classes

    @property
    def train(self) -> Samples:
        return self.splits["train"]

    @property
    def used(self) -> int:
        return sum(map(len, self.splits.values()))

    def divide_by_split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """`values` has an entry for each image of every split, in their order."""
        ends = np.cumsum([len(samples) for samples in self.splits.values()])
        return dict(zip(self.splits, np.split(values, ends[:-1]), strict=True))


def find_unusable_files(rows: Rows) -> dict[Source, str]:
    """Return the images that are missing, empty or too large, found without opening any."""
    problems = {}
    filesystem.prefetch_files(source.path for source in rows.sources)
    for row in rows:
        if not row.problem and not row.source.column:
            try:
                stat_file(row.source)
            except UnreadableImageError as error:
                problems[row.source] = str(error)
    return problems


def build_dataset(listing: Listing, unreadable: Mapping[Source, str]) -> Dataset:
    rows, skipped = listing.rows, {}
    by_split: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    for position, (source, split) in enumerate(zip(rows.sources, rows.splits, strict=True)):
        if reason := rows.problems[position] or unreadable.get(source):
            skipped[rows.names[position], split] = Skipped(rows.names[position], reason)
        else:
            by_split[split].append(position)
    usable = sorted(itertools.chain(*by_split.values()))
    make_key = functools.partial(normalise_label, case_sensitive=listing.case_sensitive)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(rows.labels[i] for i in usable).items():
        spellings[make_key(label)][label] = count
    merged = {key: list(counts) for key, counts in spellings.items() if key and len(counts) > 1}
    effective_labels = {(rows.reviewed[i] or rows.labels[i], rows.splits[i]) for i in usable}
    effective_labels |= {(name, "train") for name in listing.declared_classes}
    for label, _ in sorted(effective_labels):
        spellings[make_key(label)][label] += 0  # A correction takes the data's spelling.
    display_names = {
        key: spellings[key].most_common(1)[0][0].strip()
        for key in {make_key(label) for label, _ in effective_labels} - {""}
    }
    trained = {make_key(label) for label, split in effective_labels if split == "train"}
    tags = (
        [t for key in trained - {""} for t in parse_tags(display_names[key])]
        if listing.is_multi_label
        else []
    )
    trained = set(display_names) if listing.is_multi_label else trained
    declared_order = {make_key(name): position for position, name in enumerate(listing.class_order)}
    keys = sorted(
        display_names,
        key=lambda k: (
            k not in trained,
            declared_order.get(k, len(declared_order)),
            _make_natural_sort_key(k),
        ),
    )
    index = {label: number for number, key in enumerate(keys) for label in spellings[key]}
    # A class that corrections have emptied is no longer a label that a training image can have.
    trained_index = {label: n for label, n in index.items() if keys[n] in trained}
    return Dataset(
        listing,
        [display_names[key] for key in keys if key in trained],
        [display_names[key] for key in keys if key not in trained],
        {
            split: _build_samples(
                rows,
                by_split[split],
                trained_index if split == "train" else index,
                listing.tie_breakers,
            )
            for split in by_split
        },
        list(skipped.values()),
        {display_names[key]: merged[key] for key in keys if key in merged},
        sorted(
            {make_key(tag): tag for tag in sorted(tags)}.values(),
            key=lambda t: (
                declared_order.get(make_key(t), len(declared_order)),
                _make_natural_sort_key(make_key(t)),
            ),
        ),
    )


def adopt_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Return the same data under another run's classes. Its other labels become unseen classes."""
    if dataset.listing.is_multi_label:
        return replace(dataset, tags=list(classes))
    find_class, names = ClassMatcher(classes).find_class, [*dataset.classes, *dataset.unseen]
    unseen = [name for name in names if not find_class(name)]
    indices = {name: index for index, name in enumerate([*classes, *unseen])}
    mapping = np.array([*(indices[find_class(name) or name] for name in names), UNLABELLED])
    splits = {
        split: Samples(
            samples.rows,
            mapping[samples.labels],
            {row: mapping[votes].tolist() for row, votes in samples.votes.items()},
        )
        for split, samples in dataset.splits.items()
    }
    return replace(dataset, classes=list(classes), unseen=unseen, splits=splits)


def check_trainable(dataset: Dataset) -> None:
    path, classes = dataset.listing.path, len(dataset.outputs)
    labelled = int((dataset.train.labels != UNLABELLED).sum())
    check_mostly_readable(dataset.skipped, dataset.used)
    if classes < 2:
        has = (
            f"only one class ({quote_name(dataset.outputs[0])})"
            if classes
            else "no labelled training images"
        )
        hint = (
            "" if classes else f". To start labelling, name them with {format_parameter('classes')}"
        )
        raise CoteachError(f"{path} has {has}; training needs at least two classes{hint}")
    column = dataset.listing.columns.get("label")
    is_single = not dataset.listing.is_multi_label
    if (
        is_single
        and labelled >= 10
        and classes - len(dataset.listing.declared_classes) > 0.8 * labelled
    ):
        origin = f"column {quote_name(column)}" if column else "the directory names"
        hint = f"; set {format_parameter('label_column')}" if column else ""
        raise CoteachError(
            f"the labels in {origin} look like unique ids ({classes:,} classes for {labelled:,} "
            f"images){hint}"
        )
    if classes > limits.MAX_CLASSES:
        raise CoteachError(f"{classes:,} classes is over the limit of {limits.MAX_CLASSES:,}")


def check_mostly_readable(skipped: list[Skipped], used: int) -> None:
    skipped = [item for item in skipped if item.reason not in {DROPPED, EXTRA_IMAGE, HIDDEN, MASK}]
    if len(skipped) > used:
        reason = Counter(item.reason for item in skipped).most_common(1)[0][0]
        example = next(item.image for item in skipped if item.reason == reason)
        raise CoteachError(
            f"{len(skipped):,} of {len(skipped) + used:,} images cannot be used; "
            f"the most common reason: {reason} ({quote_name(example)})"
        )


def _build_samples(
    rows: Rows, indices: list[int], index: Mapping[str, int], tie_breakers: Mapping[str, str]
) -> Samples:
    positions: dict[Source, int] = {}
    first_indices: list[int] = []
    labels: list[int] = []
    votes: dict[int, list[int]] = {}
    annotations, has_annotators = [], len(set(rows.annotators)) > 1
    for row in indices:
        label = index.get(rows.labels[row], UNLABELLED)
        position = positions.setdefault(rows.sources[row], len(labels))
        if has_annotators and label != UNLABELLED:
            annotations.append((position, rows.annotators[row], label))
        if position == len(labels):
            first_indices.append(row)
            labels.append(label)
        elif labels[position] == UNLABELLED:
            labels[position] = label
        elif label != UNLABELLED:
            votes.setdefault(position, [labels[position]]).append(label)
    for position, row_votes in votes.items():
        preferred = index.get(tie_breakers.get(rows.names[first_indices[position]], ""))
        if preferred is not None:
            row_votes.sort(key=preferred.__ne__)
        labels[position] = _find_majority(row_votes)
    unique_rows = rows if first_indices == list(range(len(rows))) else rows.select(first_indices)
    for position, reviewed in enumerate(unique_rows.reviewed):
        if reviewed:
            votes.setdefault(position, [] if labels[position] == UNLABELLED else [labels[position]])
            labels[position] = index[reviewed]
    return Samples(unique_rows, np.array(labels, np.int64), votes, annotations)


def _find_majority(votes: list[int]) -> int:
    """Return the most frequent vote, and the earliest of them in a tie."""
    return max(votes, key=votes.count, default=UNLABELLED)


def _make_natural_sort_key(key: str) -> list[tuple[int, str]]:
    """Return a key that sorts `2` before `10`."""
    return [(len(part), part) if part.isdigit() else (99, part) for part in re.split(r"(\d+)", key)]


def sort_rows(listing: Listing) -> Listing:
    """Sort independently of the table's order. Tied votes get a pseudo-random order."""
    rows = listing.rows

    def make_sort_key(index: int) -> tuple[str, bytes, bytes]:
        name, digest = rows.names[index], rows.digests[index]
        tie_breaker = hashlib.sha256(digest + rows.labels[index].encode(errors="replace")).digest()[
            :4
        ]
        return _GENERATED_SUFFIX.sub("", name) if "#" in name else name, digest, tie_breaker

    return replace(listing, rows=rows.select(sorted(range(len(rows)), key=make_sort_key)))
