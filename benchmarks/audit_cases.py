"""Whole benchmark columns as arrays, for the benchmarks of reviewing and of team jobs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from benchmarks.common import parse_column
from benchmarks.derived_images import WEAK_FEATURES, load_weak_arrays
from benchmarks.on_features import Arrays, load_arrays
from coteach.config.readouts import OUTPUT

SIGN_READOUTS = ("6:centre", "9:centre")  # what a run on `signs` chooses


def load_column(spec: str, readouts: Sequence[str] = (OUTPUT,)) -> Arrays:
    return load_arrays(parse_column(spec), readouts=tuple(readouts))


def flip_labels(data: Arrays, probability: float, seed: int = 1) -> Arrays:
    random, true_labels = np.random.default_rng(seed), data.true_labels
    class_count = true_labels.max() + 1
    targets = (true_labels + random.integers(1, class_count, len(true_labels))) % class_count
    is_flipped = random.random(len(targets)) < probability
    return data._replace(labels=np.where(is_flipped, targets, true_labels))


def select_rows(data: Arrays, rows: slice | np.ndarray) -> Arrays:
    return Arrays(data.features[rows], data.labels[rows], data.true_labels[rows], *data[3:5])


def _load_last(spec: str, count: int) -> Arrays:
    return select_rows(load_column(spec), slice(-count, None))


CASES: dict[str, Callable[[], Arrays]] = {
    **{
        f"{spec.replace(':', ' ')}, {variant}": partial(load_weak_arrays, spec, variant)
        for spec in ("cifar10h:person", "cifar10h:clean", "cifar10n:aggregate")
        for variant in WEAK_FEATURES
    },
    "signs clean": partial(load_column, "signs:clean", SIGN_READOUTS),
    "signs light": partial(load_column, "signs:light", SIGN_READOUTS),
    "signs light, `output`": partial(load_column, "signs:light"),
    "clothing clean": partial(load_column, "clothing:clean"),
    "clothing, 5%": lambda: flip_labels(load_column("clothing:clean"), 0.05),
    "cifar10n 4,000, 5%": lambda: flip_labels(_load_last("cifar10n:clean", 4000), 0.05),
    "cifar100 8,000, 4%": lambda: flip_labels(_load_last("cifar100:clean", 8000), 0.04),
}
