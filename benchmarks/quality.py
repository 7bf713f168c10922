"""What each value of `--quality` costs and gives."""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score

from benchmarks import peer
from benchmarks.common import CLEAN, Stopwatch, parse_column, print_table
from benchmarks.on_features import load_arrays, run_trial
from benchmarks.scoring import average_scores
from coteach.config.runtime import resolve_runtime
from coteach.config.settings import QUALITIES
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.inference.engines import OnnxEngine, run_inference

TIMED_IMAGES, SCORED = 200, 6000


def measure_rows() -> Iterator[list[object]]:
    photos = parse_column("clothing:clean").read("test").train.sources[:TIMED_IMAGES]
    for quality, (name, size) in QUALITIES.items():
        backbone = load_frozen_backbone(name, size)
        engine = OnnxEngine(backbone.get_graph(), len(photos))
        with Stopwatch() as watch:
            list(run_inference(engine, backbone.preprocessing, photos, quality))
        scores = average_scores(
            [
                run_trial(load_arrays(parse_column("cifar10n-5000:worst"), (name, size)), seed)
                for seed in range(3)
            ]
        )
        yield [
            f"`{quality}`",
            name,
            size,
            round(len(photos) / watch.seconds),
            scores["accuracy"],
            scores["F1"],
        ]


def measure_best_quality() -> Iterator[list[object]]:
    """The features take 40 minutes the first time."""
    data = load_arrays(parse_column("cifar10n:worst"), QUALITIES["best"])
    scores = average_scores([run_trial(data, seed) for seed in range(3)])
    yield ["`best`, all of cifar10n worst", *(scores[key] for key in ("accuracy", "F1", "AP"))]


def measure_approximations() -> Iterator[list[object]]:
    """What int8 and fewer pixels cost: logistic regression on clean labels, cross-validated."""
    name, size = QUALITIES["default"]
    for data in map(parse_column, CLEAN):
        sources, true_labels = (
            data.read("train").train.sources[:SCORED],
            data.read_true_labels()[:SCORED],
        )
        cells = []
        for pixels, precision in ((224, "float32"), (size, "auto")):
            backbone = load_frozen_backbone(name, pixels, resolve_runtime(precision=precision))
            features = extract_features(sources, backbone).values
            features = peer.normalise_features(features, features.mean(0, dtype=np.float32))
            folds = StratifiedKFold(5, shuffle=True, random_state=0)
            model = LogisticRegression(alpha=0.1, max_iter=200)
            cells.append(
                f"{100 * cross_val_score(model, features, true_labels, cv=folds).mean():.2f}"
            )
        yield [data.directory.name, *cells]


if __name__ == "__main__":
    print_table(
        ["Quality", "Backbone", "Pixels", "Photos a second", "Accuracy", "F1"], measure_rows()
    )
    print_table(["", "Accuracy", "F1", "AP"], measure_best_quality())
    print_table(["Set", "float32 at 224 pixels", "`default`"], measure_approximations())
