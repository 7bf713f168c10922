"""Kinds of noise and data for the audit: the cases that guided the defaults, and some set aside."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from benchmarks import peer
from benchmarks.common import CLEAN, NOISY, parse_column
from benchmarks.derived_images import WEAK_FEATURES, augment_arrays, load_weak_arrays
from benchmarks.on_features import Arrays, load_arrays
from coteach.config.readouts import OUTPUT

Cases = dict[str, Callable[[], Arrays]]

SIGN_READOUTS = ("6:centre", "9:centre")  # what a run on `signs` chooses
CLIP_READOUTS = ("output", "6:mean", "6:centre", "9:centre")


def load_column(spec: str, readouts: Sequence[str] = (OUTPUT,)) -> Arrays:
    return load_arrays(parse_column(spec), readouts=tuple(readouts))


def load_clips(name: str, readouts: Sequence[str]) -> Arrays:
    """Load the `clips` data, with an empty test set and the tracks as true groups."""
    column = parse_column(f"clips:{name}")
    features, true_labels = (
        column.load_features("train", readouts=readouts),
        column.read_true_labels(),
    )
    tracks = pd.read_parquet(column.get_path("train"))["track"].to_numpy()
    return Arrays(
        features, column.read_labels(), true_labels, features[:0], true_labels[:0], tracks
    )


def flip_labels(
    data: Arrays, probability: np.ndarray | float, targets: np.ndarray | None = None, seed: int = 1
) -> Arrays:
    random, classes = np.random.default_rng(seed), data.true_labels.max() + 1
    if targets is None:
        targets = (data.true_labels + random.integers(1, classes, len(data.true_labels))) % classes
    return data._replace(
        labels=np.where(random.random(len(targets)) < probability, targets, data.true_labels)
    )


def flip_by_similarity(data: Arrays) -> Arrays:
    """Flip labels to the nearest other class centre, with a probability that grows with its
    similarity."""
    features = peer.normalise_features(data.features, data.features.mean(0, dtype=np.float32))
    centres = np.stack(
        [features[data.true_labels == c].mean(0) for c in range(data.true_labels.max() + 1)]
    )
    similarity, rows = features @ centres.T, np.arange(len(features))
    own = similarity[rows, data.true_labels].copy()
    similarity[rows, data.true_labels] = -np.inf
    closeness = (similarity.max(1) - own).argsort().argsort() / len(rows)
    return flip_labels(data, 0.1 + 0.35 * closeness, similarity.argmax(1))


def take_first(data: Arrays, count: int, classes: tuple[int, ...] = ()) -> Arrays:
    """Return the first `count` training images, restricted to `classes` if any are given."""
    classes = classes or tuple(range(data.true_labels.max() + 1))
    train = np.flatnonzero(np.isin(data.true_labels, classes))[:count]
    test = np.isin(data.test_true_labels, classes)
    true_labels, test_true_labels = (
        np.searchsorted(classes, a) for a in (data.true_labels[train], data.test_true_labels[test])
    )
    return Arrays(
        data.features[train], true_labels, true_labels, data.test_features[test], test_true_labels
    )


def flip_by_uncertainty(data: Arrays, temperature: float) -> Arrays:
    """Draw labels from a classifier at `temperature`, so that only hard images get wrong ones."""
    features = peer.normalise_features(data.features, data.features.mean(0, dtype=np.float32))
    logits = LogisticRegression().fit(features, data.true_labels).decision_function(features)
    draws = np.random.default_rng(1).gumbel(size=logits.shape)
    return data._replace(labels=(logits / temperature + draws).argmax(1))


def select_rows(data: Arrays, rows: slice | np.ndarray) -> Arrays:
    return Arrays(data.features[rows], data.labels[rows], data.true_labels[rows], *data[3:5])


def load_digit_arrays() -> Arrays:
    pixels, true_labels = load_digits(return_X_y=True)
    return Arrays(
        pixels[:1300], true_labels[:1300], true_labels[:1300], pixels[1300:], true_labels[1300:]
    )


def add_rare_class(classes: tuple[int, int], draw: int) -> Arrays:
    """Return 400 images of one class and 10 of another, with 10% of the labels swapped."""
    data = take_first(load_column("cifar10n:clean"), 10_000, tuple(sorted(classes)))
    common, rare = (np.flatnonzero(data.true_labels == (c == max(classes))) for c in classes)
    rows = np.r_[common[400 * draw :][:400], rare[10 * draw :][:10]]
    return flip_labels(select_rows(data, rows), 0.1, seed=draw)


def assign_grades(data: Arrays, visibility: float, share: float) -> Arrays:
    """Label five ordered grades of a severity whose correlation with the features is `visibility`.
    A `share` of the labels is moved by two grades or more."""
    random, row_count = np.random.default_rng(3), len(data.features)
    features = np.concatenate([data.features, data.test_features]).astype(np.float32)
    visible = stats.zscore(stats.zscore(features) @ random.normal(size=features.shape[1]))
    severity = visibility * visible + (1 - visibility**2) ** 0.5 * random.normal(size=len(visible))
    grades = np.digitize(severity, np.quantile(severity, [0.25, 0.45, 0.7, 0.88]))
    train, test = grades[:row_count], grades[row_count:]
    is_far = np.abs(train[:, None] - np.arange(5)) > 1
    moved = (is_far * random.random(is_far.shape)).argmax(1)
    return flip_labels(Arrays(data.features, train, train, data.test_features, test), share, moved)


def misfile_block(data: Arrays, source: int, destination: int, count: int) -> Arrays:
    labels = data.labels.copy()
    labels[np.flatnonzero(data.true_labels == source)[:count]] = destination
    return data._replace(labels=labels)


def _load_clothing() -> Arrays:
    return load_column("clothing:clean")


def _load_cifar(count: int, classes: tuple[int, ...] = ()) -> Arrays:
    return take_first(load_column("cifar10n:clean"), count, classes)


def _load_last(spec: str, count: int) -> Arrays:
    return select_rows(load_column(spec), slice(-count, None))


def _flip_by_class(data: Arrays, rates: np.ndarray) -> Arrays:
    return flip_labels(data, rates[data.true_labels])


def _flip_to(data: Arrays, rate: float, destinations: np.ndarray) -> Arrays:
    return flip_labels(data, rate, destinations[data.true_labels])


def _take_long_tail(data: Arrays, share: float, decay: float) -> Arrays:
    draws = np.random.default_rng(2).random(len(data.labels))
    return select_rows(data, draws < share * decay**data.true_labels)


def _name_cases(load: Callable[..., Arrays], specs: Sequence[str], *arguments: object) -> Cases:
    suffix = "".join(f", {text}" for text in arguments if isinstance(text, str))
    return {spec.replace(":", " ") + suffix: partial(load, spec, *arguments) for spec in specs}


SIX_COLUMNS = _name_cases(load_column, NOISY)
HAT, SHOES, T_SHIRT = 4, 11, 14  # classes of `clothing`
DEVELOPMENT: Cases = {
    **SIX_COLUMNS,
    **_name_cases(load_column, [*CLEAN, "cifar10h:person"]),
    **_name_cases(load_column, ["signs:lookalike", "signs:light", "signs:clean"], SIGN_READOUTS),
    "signs lookalike, `output`": partial(load_column, "signs:lookalike"),
    **{
        name: load
        for variant in WEAK_FEATURES
        for name, load in _name_cases(
            load_weak_arrays, ["cifar10h:person", "cifar10h:clean"], variant
        ).items()
    },
    **_name_cases(load_weak_arrays, NOISY[:3], "84 pixels"),
    "clips noisy": partial(load_clips, "noisy", CLIP_READOUTS),
    "clips noisy, `output`": partial(load_clips, "noisy", [OUTPUT]),
    "clips clean": partial(load_clips, "clean", CLIP_READOUTS),
    "clothing 800 × 3 copies": partial(augment_arrays, "clothing:uniform", slice(800)),
    "… turned by 90° too": partial(augment_arrays, "clothing:uniform", slice(800, 1400), True),
    **{f"400 ships, 10 birds, draw {n}": partial(add_rare_class, (8, 2), n) for n in range(4)},
    **{f"400 cats, 10 dogs, draw {n}": partial(add_rare_class, (3, 5), n) for n in range(4)},
    "five grades, 5%": lambda: assign_grades(_load_cifar(3000), 0.8, 0.05),
    "five grades, clean": lambda: assign_grades(_load_cifar(3000), 0.8, 0),
    "90 shoes under Hat": lambda: misfile_block(_load_clothing(), SHOES, HAT, 90),
    "clothing, 0 to 60% by class": lambda: _flip_by_class(
        _load_clothing(), np.linspace(0, 0.6, 17)
    ),
    "clothing, depends on the image": lambda: flip_by_similarity(_load_clothing()),
    "clothing 1,500, depends on the image": lambda: flip_by_similarity(
        _load_last("clothing:clean", 1500)
    ),
    "clothing, 5%": lambda: flip_labels(_load_clothing(), 0.05),
    "clothing, 60%": lambda: flip_labels(_load_clothing(), 0.6),
    "clothing, 25% to T-Shirt": lambda: _flip_to(_load_clothing(), 0.25, np.full(17, T_SHIRT)),
    "clothing 500, 20%": lambda: flip_labels(_load_last("clothing:clean", 500), 0.2),
    "cifar10n 5,000, depends on the image": lambda: flip_by_similarity(_load_cifar(5000)),
    "cifar10n 5,000, only hard images": lambda: flip_by_uncertainty(_load_cifar(5000), 1.5),
    "cifar10n 4,000, 5%": lambda: flip_labels(_load_last("cifar10n:clean", 4000), 0.05),
    "cifar10n 1,000, worst": lambda: _load_last("cifar10n:worst", 1000),
    "cifar10n 500, 30%": lambda: flip_labels(_load_cifar(500), 0.3),
    "cifar10n 500, clean": lambda: _load_cifar(500),
    "cifar10n 120, three classes, 20%": lambda: flip_labels(_load_cifar(120, (1, 3, 9)), 0.2),
    "cifar10n, classes 100 to 1, 30%": lambda: flip_labels(
        _take_long_tail(load_column("cifar10n:clean"), 0.4, 0.6), 0.3
    ),
    "cat and dog 2,000, 25%": lambda: flip_labels(_load_cifar(2000, (3, 5)), 0.25),
    "airplane 40% and ship 5%": lambda: _flip_by_class(
        _load_cifar(3000, (0, 8)), np.array([0.4, 0.05])
    ),
    "cifar100 4,000, noisy": lambda: _load_last("cifar100:noisy", 4000),
    "cifar100 6,000, 30% to the next class": lambda: _flip_to(
        _load_last("cifar100:clean", 6000), 0.3, np.roll(np.arange(100), -1)
    ),
    "five kinds of people, clean": lambda: take_first(
        load_column("cifar100:clean"), 1000, (2, 11, 35, 46, 98)
    ),
    "digits' pixels, depends on the image": lambda: flip_by_similarity(load_digit_arrays()),
    "digits' pixels, 25%": lambda: flip_labels(load_digit_arrays(), 0.25),
}
TREES = (47, 52, 56, 59, 96)  # classes of `cifar100`
# No default was chosen with these in view.
SET_ASIDE: Cases = {
    **_name_cases(load_weak_arrays, [*NOISY[:3], "cifar10n:clean"], "ResNet-18"),
    **_name_cases(load_weak_arrays, [*NOISY[:3], "cifar10n:clean"], "JPEG 30"),
    "signs light, `output`": partial(load_column, "signs:light"),
    "clips noisy, 9:mean": partial(load_clips, "noisy", ["9:mean"]),
    "cifar10n 700 × 4 copies": partial(augment_arrays, "cifar10n:random1", slice(700), False, 4),
    **{f"400 cars, 10 trucks, draw {n}": partial(add_rare_class, (1, 9), n) for n in range(4, 8)},
    "five grades of clothing, 8%": lambda: assign_grades(_load_clothing(), 0.87, 0.08),
    "five kinds of trees, clean": lambda: take_first(load_column("cifar100:clean"), 1000, TREES),
    "five kinds of trees, 10%": lambda: flip_labels(
        take_first(load_column("cifar100:clean"), 1000, TREES), 0.1
    ),
    "cifar100 8,000, 4%": lambda: flip_labels(_load_last("cifar100:clean", 8000), 0.04),
    "cifar10n 2,000, aggregate": lambda: _load_last("cifar10n:aggregate", 2000),
}
