"""Whole runs on a few hundred images, beside the end-to-end peer's errors. Features are cached."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.metrics import f1_score

import coteach
from benchmarks import peer
from benchmarks.common import (
    END_TO_END,
    RESULTS,
    Column,
    enter_scratch_project,
    parse_column,
    print_table,
)
from benchmarks.scoring import predict_from_features
from coteach import progress

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-class-names": {"class_names": False},
    "no-cascade": {"cascade": "none"},
}


@functools.cache
def get_order(data: Column, split: str) -> np.ndarray:
    """A draw is a slice of this permutation of the rows."""
    return np.random.default_rng(0).permutation(len(data.read(split).train))


def write_draw(data: Column, slices: dict[str, slice], directory: Path) -> Column:
    for split, part in slices.items():
        path, rows = data.get_path(split), get_order(data, split)[part]
        if path.suffix == ".csv":
            table = pd.read_csv(path).iloc[rows]
            table["image"] = [path.parent / name for name in table["image"]]
            table.to_csv(directory / path.name, index=False)
        else:
            pq.write_table(pq.read_table(path).take(rows), directory / path.name)
    return Column(directory, data.name)


def read_names(draw: Column, split: str, column: str) -> np.ndarray:
    """A draw can lack a class, so labels are compared by name."""
    dataset = draw.read(split, column)
    return np.array(dataset.classes)[dataset.train.labels]


def load_peer_features(data: Column, split: str, part: slice) -> np.ndarray:
    path = RESULTS / f"peer-{data.directory.name}-{split}.npy"
    features = np.load(path) if path.exists() else np.empty((0, 384), np.float32)
    if len(missing := get_order(data, split)[len(features) : part.stop]):
        images = peer.list_images(data.get_path(split))
        features = np.r_[features, peer.compute_timm_features([images[n] for n in missing], None)]
        RESULTS.mkdir(exist_ok=True)
        np.save(path, features)
    return features[part]


def score_draw(data: Column, slices: dict[str, slice], variants: Sequence[str]) -> np.ndarray:
    """Accuracy and F1, of the peer and then of each variant."""
    with enter_scratch_project() as directory:
        draw = write_draw(data, slices, directory)
        given, expected = read_names(draw, "train", data.name), read_names(draw, "test", "clean")
        is_wrong = given != read_names(draw, "train", "clean")
        train, test = (load_peer_features(data, *item) for item in slices.items())
        classes, labels = np.unique(given, return_inverse=True)
        mean = train.mean(0)
        models = peer.fit_models(peer.normalise_features(train, mean), labels, 0)
        predictions = (classes[m.predict(peer.normalise_features(test, mean))] for m in models)
        accuracy = max(np.mean(predicted == expected) for predicted in predictions)
        scores = [(accuracy, f1_score(is_wrong, models[1].get_label_issues()["is_label_issue"]))]
        for variant in variants:
            path, settings = draw.get_path("train"), VARIANTS[variant]
            run = coteach.train(path, variant, label_column=data.name, **settings)
            suspects = {row.image for row in run.suspects}
            flags = [name in suspects for name in draw.read("train").train.names]
            indices = predict_from_features(run, draw.load_run_features("test", run.directory))
            accuracy = np.mean(np.array(run.classes)[indices] == expected)
            scores.append((accuracy, f1_score(is_wrong, flags)))
    return 100 * np.array(scores)


def measure_rows(arguments: argparse.Namespace) -> Iterator[list[object]]:
    for data in map(parse_column, arguments.columns):
        for size in arguments.sizes:
            starts = range(0, min(arguments.pool - size + 1, arguments.draws * size), size)
            test = slice(0, arguments.test_count)
            draws = [{"train": slice(start, start + size), "test": test} for start in starts]
            scores = np.mean([score_draw(data, draw, arguments.variants) for draw in draws], 0)
            ratios = (f"{ratio:.2f}" for ratio in (100 - scores[1]) / (100 - scores[0]))
            yield [data, size, len(draws), *(f"{a:.1f} / {f1:.1f}" for a, f1 in scores), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", nargs="+", default=END_TO_END, metavar="SET:COLUMN")
    parser.add_argument("--sizes", nargs="+", type=int, default=[200, 500, 1000])
    parser.add_argument("--draws", type=int, default=3, help="at most; they share no image")
    parser.add_argument("--pool", type=int, default=3000, help="the images that draws may take")
    parser.add_argument("--test-count", type=int, default=1000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    arguments = parser.parse_args()
    header = ["Accuracy / F1", "Images", "Draws", "peer", *arguments.variants, "Errors", "1 − F1"]
    with progress.suppress_messages():
        print_table(header, measure_rows(arguments))


if __name__ == "__main__":
    main()
