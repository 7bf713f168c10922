"""Choosing what to label, searching by words, and the speed of the search and the map."""

import argparse
import statistics
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import coteach
from benchmarks import peer
from benchmarks.common import Column, Stopwatch, parse_column, print_table
from coteach.auditing.embedding import find_components, fit_embedder
from coteach.auditing.folds import select_holdout
from coteach.auditing.index import FeatureIndex
from coteach.auditing.layout import compute_layout
from coteach.auditing.priority import compute_priorities
from coteach.auditing.search import VECTOR_WIDTH, SearchIndex, build_text_space
from coteach.config.settings import SIGLIP2_BASE
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.features.cascade.fitting import fit_imputation
from coteach.features.text import TextEncoder
from coteach.review.finder import PROMPT
from coteach.review.queues import MAX_MATCHES
from coteach.storage.plan import read_plan

START_COUNT, BATCH_SIZE, FINAL_COUNT, TEST_SHARE, RANDOM_DRAW_COUNT = 100, 100, 1000, 0.25, 5
DETAILS = [
    "something red",
    "something yellow",
    "stripes",
    "printed text",
    "a wooden floor",
    "a hanger",
]

type Chooser = Callable[[np.ndarray], np.ndarray]  # from the labelled rows to each row's priority


class Pool:
    """The training split under its clean labels, less a quarter that is the test set."""

    def __init__(self, column: Column, run: coteach.Run) -> None:
        features, labels = (
            column.load_run_features("train", run.directory),
            column.read_true_labels(),
        )
        has_tracks = (
            "track" in read_listing(column.get_path("train"), ReadOptions(column.name)).header
        )
        options = ReadOptions(column.name, group_column="track" if has_tracks else None)
        groups = read_listing(column.get_path("train"), options).rows.get_group_ids()
        is_test = select_holdout(labels, groups, TEST_SHARE, 0)
        normalised = peer.normalise_features(features, features.mean(0, dtype=np.float32))
        reduced = normalised @ find_components(normalised, 256)
        self.inputs, self.labels = reduced[~is_test], labels[~is_test]
        self.test = reduced[is_test], labels[is_test]
        self.index = FeatureIndex.build(features := features[~is_test])
        self.vectors = fit_embedder(features, VECTOR_WIDTH).embed_features(features)

    def fit_classifier(self, rows: np.ndarray) -> LogisticRegression:
        return LogisticRegression(alpha=1 / 30, max_iter=1000).fit(
            self.inputs[rows], self.labels[rows]
        )

    def rank_by_priority(self, rows: np.ndarray) -> np.ndarray:
        labels = np.full(len(self.labels), -1)
        labels[rows] = self.labels[rows]
        posterior = coteach.LabelAuditor().fit(self.index, labels).posterior_
        scores, is_pool = np.zeros(len(labels)), labels < 0
        scores[is_pool] = compute_priorities(
            self.vectors[is_pool], posterior[is_pool], self.vectors[rows]
        )
        return scores

    def rank_by_active_lab(self, rows: np.ndarray) -> np.ndarray:
        from cleanlab.multiannotator import get_active_learning_scores

        model = self.fit_classifier(rows)
        labels = np.searchsorted(model.classes_, self.labels[rows])
        held_out = cross_val_predict(model, self.inputs[rows], labels, cv=3, method="predict_proba")
        return -get_active_learning_scores(
            labels[:, None], held_out, model.predict_proba(self.inputs)
        )[1]

    def simulate(self, rank_rows: Chooser) -> np.ndarray:
        """The accuracy after each batch."""
        rows = np.random.default_rng(0).permutation(len(self.labels))[:START_COUNT]
        accuracies = [self.fit_classifier(rows).score(*self.test)]
        while len(rows) < FINAL_COUNT:
            scores = rank_rows(rows)
            scores[rows] = -np.inf
            rows = np.r_[rows, np.argsort(-scores)[:BATCH_SIZE]]
            accuracies.append(self.fit_classifier(rows).score(*self.test))
        return 100 * np.array(accuracies)


def compare_choosers(column: Column, run: coteach.Run) -> None:
    pool, random = Pool(column, run), np.random.default_rng(1)
    draws = (random.permutation(len(pool.labels))[:FINAL_COUNT] for _ in range(RANDOM_DRAW_COUNT))
    target = 100 * statistics.fmean(pool.fit_classifier(rows).score(*pool.test) for rows in draws)
    counts = np.arange(START_COUNT, FINAL_COUNT + 1, BATCH_SIZE)

    def format_row(name: str, rank_rows: Chooser) -> list[object]:
        curve = pool.simulate(rank_rows)
        needed = np.interp(target, np.maximum.accumulate(curve), counts, right=np.nan)
        return [name, "more" if np.isnan(needed) else round(needed), *curve]

    choosers = {"coteach": pool.rank_by_priority, "ActiveLab": pool.rank_by_active_lab}
    header = [str(column), f"Labels for {target:.1f}%", *map(str, counts)]
    print_table(header, (format_row(*item) for item in choosers.items()))


def score_search(column: Column, run: coteach.Run) -> None:
    """On the images that the large backbone saw, with their features as they are and as the
    others' impute them."""
    features, labels = column.load_run_features("train", run.directory), column.read_true_labels()
    gate, encoder = read_plan(run.directory, run.record).cascade.gate, TextEncoder(SIGLIP2_BASE)
    small, large = np.split(features, [len(gate.classifier.weights)], 1)
    is_measured = gate.find_uncertain(small)
    classes, details = (
        np.stack([encoder.embed_text(PROMPT.format(text)) for text in texts])
        for texts in (run.classes, DETAILS)
    )

    def find_top(values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        space = build_text_space("", [values], np.ones(len(values), bool), np.arange(len(values)))
        return np.stack([space.find_matches(vector, 10).rows for vector in vectors])

    def iterate_rows() -> Iterator[list[object]]:
        rows, folds = np.flatnonzero(is_measured), np.arange(is_measured.sum()) % 5
        imputed = np.empty(large[rows].shape, np.float32)
        for fold in range(5):
            fitted = rows[folds != fold]
            imputed[folds == fold] = fit_imputation(small[fitted], large[fitted]).apply(
                small[rows[folds == fold]]
            )
        exact = peer.normalise_features(large[rows], 0) @ details.T
        expected = np.argsort(-exact, 0)[:10].T
        for name, values, true in (
            ("measured", large[rows], labels[rows]),
            ("the same, imputed", imputed, labels[rows]),
            ("the run's imputed images", large[~is_measured], labels[~is_measured]),
        ):
            common = np.flatnonzero(np.bincount(true) >= 10)
            precision = np.mean(true[find_top(values, classes[common])] == common[:, None])
            overlap = np.mean([*map(np.isin, find_top(values, details), expected)])
            yield [
                name,
                len(values),
                100 * precision,
                100 * overlap if len(true) == len(rows) else "",
            ]

    print_table(
        [str(column), "Images", "Class names: right of 10", "Details: as exact"], iterate_rows()
    )


def time_finding(column: Column, run: coteach.Run) -> None:
    """The run's features, repeated with noise."""
    features, random = column.load_run_features("train", run.directory), np.random.default_rng(0)
    rows = random.integers(len(features), size=500_000)
    vectors = fit_embedder(features, VECTOR_WIDTH).embed_features(features)[rows]
    vectors = (
        vectors + random.integers(-3, 4, vectors.shape, np.int8) * (np.abs(vectors) < 120)
    ).astype("i1")
    index, encoder = SearchIndex(vectors), TextEncoder(SIGLIP2_BASE)
    space = build_text_space("", [features[:, -768:]], np.ones(len(features), bool), rows)
    calls = {
        "similar images": lambda: index.find_matches(vectors[7], MAX_MATCHES),
        "search": lambda: space.find_matches(encoder.embed_text("a snack wrapper"), MAX_MATCHES),
        "its text tower": lambda: encoder.embed_text("a snack wrapper"),
    }
    times = {
        name: statistics.median(timeit.repeat(call, number=1, repeat=7))
        for name, call in calls.items()
    }
    with Stopwatch() as stopwatch:
        compute_layout(vectors[:50_000])
    times["the map of 50,000"] = stopwatch.seconds
    print_table(["500,000 rows", "Milliseconds"], ([n, round(1000 * t)] for n, t in times.items()))


def main() -> None:
    parts = {"labels": compare_choosers, "search": score_search, "speed": time_finding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help="such as clothing:lookalike")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--run", type=Path, help="a default run on the case; else one is made")
    arguments = parser.parse_args()
    column = parse_column(arguments.case)
    for name in arguments.parts:
        parts[name](column, column.load_run(arguments.run))


if __name__ == "__main__":
    main()
