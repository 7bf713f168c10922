"""A seeded generator of audit cases, drawn from the cached features of the benchmark sets."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import load_digits

from benchmarks import peer
from benchmarks.common import DATA, parse_column
from benchmarks.on_features import Arrays
from coteach.config.readouts import OUTPUT
from coteach.config.settings import QUALITIES

# By data set, its feature variants as readouts. The middle blocks serve as weak backbones.
DEVELOPMENT_SETS = {
    "clothing": [(OUTPUT,)],
    "cifar10n": [(OUTPUT,), (OUTPUT,), ("9:mean",), ("6:mean",)],
    "cifar100": [(OUTPUT,), (OUTPUT,), ("12:mean",)],
    "scans": [(OUTPUT,), (OUTPUT, "3:mean")],
}
# The audit's constants were not chosen on these; the choice of features has seen `signs`.
HELD_OUT_SETS = {
    "signs": [("6:centre", "9:centre"), ("6:centre",), (OUTPUT,)],
    "digits": [("pixels",)],
}
HUMAN_COLUMNS = {"cifar10n": ("aggregate", "random1", "worst"), "cifar100": ("noisy",)}
NOISE_KINDS = ("none", "uniform", "lookalike", "by image", "human")
MIN_ROW_COUNT, MAX_ROW_COUNT = 100, 5000
TEST_SHARE, MAX_TEST_ROWS = 0.2, 1000


class Pool(NamedTuple):
    """The rows of one data set, from which cases are drawn."""

    features: np.ndarray
    true_labels: np.ndarray
    human_labels: list[np.ndarray]
    tracks: np.ndarray  # Rows of one track are on one side of the test split.


class Case(NamedTuple):
    seed: int
    set_name: str
    readouts: tuple[str, ...]
    noise_kind: str
    copy_share: float
    data: Arrays

    def __str__(self) -> str:
        labels = self.data.labels
        return (
            f"{self.seed}: {self.set_name} {'+'.join(self.readouts)}, {len(labels)} × "
            f"{labels.max() + 1}, {self.noise_kind}, {self.copy_share:.0%} copies"
        )


@functools.cache
def load_pool(set_name: str, readouts: tuple[str, ...]) -> Pool:
    if set_name == "digits":
        features, true_labels = load_digits(return_X_y=True)
        return Pool(features, true_labels, [], np.arange(len(features)))
    if set_name == "scans":  # It has no images, and 384 columns for each readout.
        with np.load(DATA / "scans/train.npz") as file:
            features = file["features"][:, : 384 * len(readouts)]
            true_labels = np.unique(file["clean"], return_inverse=True)[1]
        return Pool(features, true_labels, [], np.arange(len(features)))
    column = parse_column(f"{set_name}:clean")
    features = column.load_features("train", QUALITIES["default"], readouts)
    names, tracks = HUMAN_COLUMNS.get(set_name, ()), np.arange(len(features))
    if set_name == "signs":
        tracks = pd.factorize(pd.read_parquet(column.get_path("train"))["track"])[0]
    human_labels = [column.read("train", name).train.labels for name in names]
    return Pool(features, column.read_labels(), human_labels, tracks)


def draw_case(
    seed: int,
    sets: dict[str, list[tuple[str, ...]]],
    max_row_count: int = MAX_ROW_COUNT,
    load: Callable[[str, tuple[str, ...]], Pool] = load_pool,
) -> Case:
    """Draw the set, features, size, classes, balance, noise and copies of one case. The row count
    and the class count are log-uniform, as far as the set allows."""
    random = np.random.default_rng(seed)
    set_name = list(sets)[seed % len(sets)]
    readouts = sets[set_name][random.integers(len(sets[set_name]))]
    pool = load(set_name, readouts)
    row_count = round(stats.loguniform.rvs(MIN_ROW_COUNT, max_row_count, random_state=random))
    is_test = (random.random(pool.tracks.max() + 1) < TEST_SHARE)[pool.tracks]
    classes, rows = _draw_rows(pool.true_labels, ~is_test, row_count, random)
    indices = np.full(pool.true_labels.max() + 1, -1)
    indices[classes] = np.arange(len(classes))
    features, true_labels = pool.features[rows], indices[pool.true_labels[rows]]

    kinds = [*NOISE_KINDS, "human"] if pool.human_labels else NOISE_KINDS[:-1]
    kind = kinds[random.integers(len(kinds))]
    if kind == "human":  # A label outside the drawn classes is replaced by the true one.
        labels = indices[pool.human_labels[random.integers(len(pool.human_labels))][rows]]
        labels = np.where(labels < 0, true_labels, labels)
    else:
        labels = _draw_labels(features, true_labels, kind, random)

    sources, copy_share = np.arange(len(rows)), 0.0
    if random.random() < 0.2:
        copy_share = random.uniform(0.05, 1)
        features, sources = _draw_copies(features, true_labels, copy_share, random)
    test = np.flatnonzero(is_test & (indices[pool.true_labels] >= 0))[:MAX_TEST_ROWS]
    data = Arrays(
        features,
        labels[sources],
        true_labels[sources],
        pool.features[test],
        indices[pool.true_labels[test]],
        pool.tracks[rows][sources],
    )
    return Case(seed, set_name, readouts, kind, copy_share, data)


def _draw_rows(
    true_labels: np.ndarray, is_available: np.ndarray, row_count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and up to `row_count` of their rows. A third of the cases have a long
    tail, of up to 30 to 1."""
    sizes = np.bincount(true_labels[is_available])
    classes = random.permutation(np.flatnonzero(sizes >= 5))
    class_count = round(stats.loguniform.rvs(2, len(classes) + 0.5, random_state=random))
    needed_count = np.searchsorted(sizes[classes].cumsum(), row_count) + 1
    classes = classes[: min(max(class_count, needed_count), row_count // 5)]
    weights = np.zeros(len(sizes))
    ratio = random.uniform(3, 30) if random.random() < 1 / 3 else 1
    weights[classes] = np.geomspace(1, 1 / ratio, len(classes))
    rows = np.flatnonzero(is_available & np.isin(true_labels, classes))
    # Weighted sampling without replacement, after two rows of every class.
    keys = random.exponential(size=len(rows)) / weights[true_labels[rows]]
    keys[pd.Series(keys).groupby(true_labels[rows]).rank().to_numpy() <= 2] = 0
    return classes, random.permutation(rows[np.argsort(keys)[:row_count]])


def _draw_labels(
    features: np.ndarray, true_labels: np.ndarray, kind: str, random: np.random.Generator
) -> np.ndarray:
    """Return labels with noise of `kind`, at a rate from 3% to 40%; with two classes, to 30%."""
    class_count, rows = true_labels.max() + 1, np.arange(len(true_labels))
    rates = random.uniform(0.03, 0.4 if class_count > 2 and kind == "uniform" else 0.3)
    unit = peer.normalise_features(features, features.mean(0, dtype=np.float32))
    centres = np.stack([unit[true_labels == c].mean(0) for c in range(class_count)])
    if kind == "none":
        return true_labels
    if kind == "uniform":
        targets = (true_labels + random.integers(1, class_count, len(rows))) % class_count
    elif kind == "lookalike":
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        targets = (centres @ centres.T - 9 * np.eye(class_count)).argmax(1)[true_labels]
    else:  # To the nearest other class centre, more often the closer that is.
        similarity = unit @ centres.T
        others = similarity - 9 * np.eye(class_count)[true_labels]
        closeness = stats.rankdata(others.max(1) - similarity[rows, true_labels]) / len(rows)
        targets, rates = others.argmax(1), rates * (0.3 + 1.4 * closeness)
    return np.where(random.random(len(rows)) < rates, targets, true_labels)


def _draw_copies(
    features: np.ndarray, true_labels: np.ndarray, share: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return as many rows, of which `share` are in bursts, and the source row of each. A frame is
    its source plus a random combination of differences within classes."""
    row_count = len(features)
    max_size = max(3, min(random.choice([3, 10, 60]), row_count // 25))
    sizes = random.integers(2, max_size + 1, row_count)
    sizes[sizes.cumsum() > max(share * row_count, sizes[0])] = 1
    sources = np.arange(row_count).repeat(sizes)[:row_count]
    centres = np.stack([features[true_labels == c].mean(0) for c in range(true_labels.max() + 1)])
    residuals = (features - centres[true_labels]).astype(np.float32)[:256]
    mixing = random.standard_normal((row_count, len(residuals)), np.float32)
    scales = random.uniform(0.1, 0.5) * (sizes[sources] > 1) / len(residuals) ** 0.5
    return (features[sources] + scales[:, None] * (mixing @ residuals)).astype("f"), sources
