"""Held-out labels, batches, annotators, boxes and unfamiliar images, beside cleanlab on the same
features. Arguments select parts."""

import contextlib
import io
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.multiannotator import get_label_quality_multiannotator, get_majority_vote_label
from cleanlab.outlier import OutOfDistribution
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

import coteach
from benchmarks import peer
from benchmarks.audit_cases import SIGN_READOUTS, flip_labels, load_column, select_rows
from benchmarks.common import COTEACH, DATA, parse_column, print_table, time_process
from benchmarks.on_features import Arrays
from coteach import LabelAuditor, progress
from coteach.auditing.index import FeatureIndex
from coteach.config.settings import QUALITIES
from coteach.data import boxes
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.data.sources import Source
from coteach.data.writers import write_dataset
from coteach.data.writers.changes import Change
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone

Rows = Iterator[list[object]]
SEEDS = range(3)
ANNOTATOR_ERRORS = 0.05, 0.15, 0.25, 0.35, 0.5
DATALAB = """
import sys, numpy as np
from cleanlab import Datalab
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
features, labels = map(np.load, sys.argv[1:])
probabilities = cross_val_predict(LogisticRegression(), features, labels, method="predict_proba")
types = {"label": {}, "outlier": {}, "near_duplicate": {}}
lab = Datalab({"y": labels}, label_name="y")
lab.find_issues(features=features, pred_probs=probabilities, issue_types=types)
assert len(lab.get_issue_summary()) == 3
"""


def format_pairs(results: list[list[float]], scale: float = 100) -> list[str]:
    """Each seed's values, as ours and the peer's in turn."""
    return [
        f"{result:.1f} / {baseline:.1f}"
        for result, baseline in scale * np.mean(results, 0).reshape(-1, 2)
    ]


def normalise_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
    return [peer.normalise_features(a, arrays[0].mean(0, dtype=np.float32)) for a in arrays]


def load_signs(name: str) -> Arrays:
    return load_column(f"signs:{name}", SIGN_READOUTS)


def plant_test_noise(data: Arrays, seed: int) -> Arrays:
    test = Arrays(data.test_features, data.test_true_labels, data.test_true_labels, *data[3:5])
    return flip_labels(test, 0.1, seed=seed)


def measure_test_labels(_: Path) -> Rows:
    cases: dict[str, tuple[Arrays, Callable[[Arrays, int], Arrays]]] = {
        "clothing lookalike, 10% planted": (load_column("clothing:lookalike"), plant_test_noise),
        "signs light, 10% planted": (load_signs("light"), plant_test_noise),
        "cifar10n aggregate, `cifar10h`": (
            load_column("cifar10n:aggregate"),
            lambda *_: load_column("cifar10h:person"),
        ),
    }
    for name, (data, make_test) in cases.items():
        train, test_features = normalise_arrays(data.features, make_test(data, 0).features)
        probabilities = peer.fit_models(train, data.labels, 0)[1].predict_proba(test_features)
        results = []
        for seed in SEEDS:
            test, auditor = (
                make_test(data, seed),
                LabelAuditor(seed=seed).fit(data.features, data.labels),
            )
            flags = auditor.score_samples(test.features, test.labels).suspect
            peer_flags = find_label_issues(test.labels, probabilities, n_jobs=1)
            results.append(
                [f1_score(test.labels != test.true_labels, f) for f in (flags, peer_flags)]
            )
        result, baseline = 1 - np.mean(results, 0)
        yield [
            f"test labels, {name}: F1",
            *format_pairs(results),
            f"1 − F1 is {result / baseline:.2f} of its",
        ]


def measure_batches(_: Path) -> Rows:
    """The last 1,000 images, whole and in batches of 40. The peer is an audit of everything."""
    cifar = select_rows(load_column("cifar10n:aggregate"), slice(6000))
    for name, data in (
        ("clothing lookalike", load_column("clothing:lookalike")),
        ("cifar10n aggregate", cifar),
    ):
        results = []
        for seed in SEEDS:
            data = select_rows(data, np.random.default_rng(seed).permutation(len(data.labels)))
            old, new = select_rows(data, slice(-1000)), select_rows(data, slice(-1000, None))
            auditor, is_wrong = (
                LabelAuditor().fit(old.features, old.labels),
                new.labels != new.true_labels,
            )
            together = LabelAuditor().fit(data.features, data.labels).p_wrong_[-1000:]
            results.append([])
            for size in (1000, 40):
                batches = [
                    rows for rows in np.arange(1000).reshape(-1, size) if is_wrong[rows].any()
                ]
                result = [
                    auditor.score_samples(new.features[rows], new.labels[rows]).p_wrong
                    for rows in batches
                ]
                for rankings in (result, [together[rows] for rows in batches]):
                    scores = map(
                        average_precision_score, (is_wrong[rows] for rows in batches), rankings
                    )
                    results[-1].append(np.mean(list(scores)))
        for size, cell in zip(("1,000", "40"), format_pairs(results), strict=True):
            yield [f"batches of {size}, {name}: AP", cell, "beside auditing everything together"]


def simulate_annotators(data: Arrays, seed: int) -> np.ndarray:
    """Each image has one to three of five annotators. Their mistakes go to similar classes."""
    random, true = np.random.default_rng(seed), data.true_labels
    (features,) = normalise_arrays(data.features)
    centres = np.stack([features[true == c].mean(0) for c in range(true.max() + 1)])
    likeness = np.argsort(-(centres @ centres.T - 9 * np.eye(len(centres))), 1)[:, :3]
    mistakes = likeness[true[:, None], random.integers(3, size=(len(true), 5))]
    votes = np.where(random.random(mistakes.shape) < ANNOTATOR_ERRORS, mistakes, true[:, None])
    is_asked = random.random(votes.shape).argsort(1) < random.integers(1, 4, len(true))[:, None]
    return np.where(is_asked, votes, np.nan)


def measure_annotators(_: Path) -> Rows:
    cifar = select_rows(load_column("cifar10n:clean"), slice(6000))
    for name, data in (("cifar10n 6,000", cifar), ("signs", load_signs("clean"))):
        results, (features,) = [], normalise_arrays(data.features)
        for seed in SEEDS:
            votes = simulate_annotators(data, seed)
            majority = get_majority_vote_label(pd.DataFrame(votes))
            cast = [
                (r, a, int(votes[r, a])) for r, a in zip(*np.nonzero(~np.isnan(votes)), strict=True)
            ]
            auditor = LabelAuditor(seed=seed).fit(data.features, majority, annotations=cast)
            model = LogisticRegression(alpha=0.3, max_iter=1000)
            probabilities = cross_val_predict(
                model, features, majority, method="predict_proba", n_jobs=-1
            )
            crowd = get_label_quality_multiannotator(
                pd.DataFrame(votes), probabilities, verbose=False
            )
            consensus = auditor.suggested_, crowd["label_quality"]["consensus_label"].to_numpy()
            skills = (
                [s.accuracy.estimate for s in sorted(auditor.annotators_)],
                crowd["annotator_stats"].sort_index()["annotator_quality"],
            )
            results.append(
                [(labels != data.true_labels).mean() for labels in consensus]
                + [-spearmanr(skill, ANNOTATOR_ERRORS)[0] for skill in skills]
            )
        errors, ranks = format_pairs(results)
        yield [
            f"annotators, {name}: consensus errors",
            errors,
            f"rank correlation of skills {ranks}",
        ]


def measure_unfamiliar(_: Path) -> Rows:
    clothing, signs = load_column("clothing:lookalike"), load_column("signs:lookalike")
    cifar = select_rows(load_column("cifar10n:aggregate"), slice(6000))
    cases = [
        ("clothing; cifar10n", clothing, cifar.test_features),
        ("cifar10n 6,000; clothing", cifar, clothing.test_features),
        ("cifar10n 6,000; signs", cifar, signs.test_features),
    ]
    for name, data, held in (
        ("cifar10n 6,000", cifar, [4, 9]),
        ("clothing", clothing, [4, 5, 13]),
        ("signs", load_signs("light"), [1, 14, 25, 35]),
    ):
        is_held = np.isin(data.test_true_labels, held)
        kept = select_rows(data, ~np.isin(data.true_labels, held) & ~np.isin(data.labels, held))
        kept = kept._replace(test_features=data.test_features[~is_held])
        cases.append((f"{name}; held-out classes", kept, data.test_features[is_held]))
    for name, data, others in cases:
        test = np.concatenate([data.test_features[:2000], others[:1000]])
        is_other = np.arange(len(test)) >= len(data.test_features[:2000])
        index = FeatureIndex.build(data.features)
        auditor = LabelAuditor().fit(index, data.labels)
        model = auditor.get_outlier_model()
        predicted = np.searchsorted(auditor.classes_, auditor.score_samples(test).predicted)
        scores = model.compute_novelty(index.scaling.transform(test), predicted)
        train, test = normalise_arrays(data.features, test)
        with contextlib.redirect_stdout(io.StringIO()):
            (detector := OutOfDistribution()).fit(features=train)
            both = [roc_auc_score(is_other, s) for s in (scores, -detector.score(features=test))]
        usual, other = ((scores > model.novelty_threshold)[is_other == f].mean() for f in (0, 1))
        yield [
            f"unfamiliar images, {name}: AUROC",
            *format_pairs([both]),
            f"marks {other:.0%} of them, and {usual:.1%} of the usual",
        ]


def plant_foreign_rows(
    data: Arrays, foreign: np.ndarray, row_count: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield features and labels: `row_count` rows of `data`, and then 1 to 30 rows of `foreign`,
    with random labels or with one label."""
    random = np.random.default_rng(seed)
    for count, label_count in ((1, 1), (4, 4), (4, 1), (12, 12), (12, 1), (30, 30), (30, 1)):
        rows = random.permutation(len(data.labels))[:row_count]
        labels = np.resize(random.choice(data.labels[rows], label_count), count)
        planted = random.permutation(foreign)[:count]
        yield np.r_[data.features[rows], planted], np.r_[data.labels[rows], labels]


def measure_foreign(_: Path) -> Rows:
    """Blood smears, which form a tight cluster, and another data set's images, which vary."""
    clothing, cifar = load_column("clothing:lookalike"), load_column("cifar10n:worst")
    paths = sorted((DATA / "cells/JPEGImages").iterdir())[::11]
    backbone = load_frozen_backbone(*QUALITIES["default"])
    smears = extract_features([Source(str(path)) for path in paths], backbone).values
    for name, data, foreign in (
        ("clothing; blood smears", clothing, smears),
        ("clothing; cifar10n", clothing, cifar.test_features),
        ("cifar10n; blood smears", cifar, smears),
        ("cifar10n; clothing", cifar, clothing.test_features),
    ):
        shares = []
        for seed, row_count in enumerate((300, 1000, 3500)):
            for features, labels in plant_foreign_rows(data, foreign, row_count, seed):
                auditor = LabelAuditor().fit(features, labels)
                flags = auditor.outlier_score_ > auditor.config.outlier_threshold
                shares.append([flags[row_count:].mean(), flags[:row_count].mean()])
        flagged, others = np.mean(shares, 0)
        yield [
            f"foreign images, {name}: flagged",
            f"{100 * flagged:.1f}",
            f"and {others:.1%} of the others",
        ]


def measure_boxes(work_directory: Path) -> Rows:
    """The published classes, which have mistakes of their own, are the answer key."""
    listing, scores = read_listing(DATA / "cells", ReadOptions()), []
    rows, classes = (
        [row for row in listing.rows if not row.problem],
        sorted(set(listing.rows.labels)),
    )
    assert listing.layout == boxes.VOC
    for seed in SEEDS:
        random, noisy = np.random.default_rng(seed), work_directory / f"cells-{seed}"
        changes = {
            row.name: Change(random.choice([c for c in classes if c != row.label]), "planted")
            for row in rows
            if random.random() < 0.1
        }
        write_dataset(listing, ReadOptions(), changes, noisy, copy=False)
        found = coteach.audit(noisy, work_directory / f"run-{seed}", seed=seed).labels
        scores.append(
            f1_score([row.image in changes for row in found], [row.suspect for row in found])
        )
    yield ["boxes of `cells`, 10% changed: F1", f"{100 * np.mean(scores):.1f}", ""]


def measure_speed(work_directory: Path) -> Rows:
    """Whole processes. The last of two runs, with cached features but for the batch's."""
    for spec in ("clothing:lookalike", "cifar10n:aggregate"):
        column, data, out = (
            parse_column(spec),
            load_column(spec),
            work_directory / spec.replace(":", "-"),
        )
        command = [*COTEACH, "audit", column.get_path("train"), "--label-column", column.name]
        result = [
            time_process([*command, "--readouts=output", "--out", out, "--overwrite"])
            for _ in range(2)
        ][-1]
        files = work_directory / "features.npy", work_directory / "labels.npy"
        for file, values in zip(
            files, (*normalise_arrays(data.features), data.labels), strict=True
        ):
            np.save(file, values)
        baseline = time_process([sys.executable, "-c", DATALAB, *files]).seconds
        yield [
            f"`audit` and Datalab, {column}: seconds",
            f"{result.seconds:.1f} / {baseline:.1f}",
            f"{baseline / result.seconds:.1f}×",
        ]
    for row in pd.read_csv(DATA / "clothing/test.csv").head(40).itertuples():
        (directory := work_directory / "batch" / row.clean).mkdir(parents=True, exist_ok=True)
        copy = Path(shutil.copy(DATA / "clothing" / row.image, directory))
        copy.write_bytes(
            copy.read_bytes() + work_directory.name.encode()
        )  # so that it is not cached
    command = [*COTEACH, "audit", work_directory / "batch", "--out", work_directory / "judged"]
    timing = time_process([*command, "--reference-run", work_directory / "clothing-lookalike"])
    yield ["a batch of 40 new photos: seconds", f"{timing.seconds:.1f}", ""]


PARTS = [
    measure_test_labels,
    measure_batches,
    measure_annotators,
    measure_unfamiliar,
    measure_foreign,
    measure_boxes,
    measure_speed,
]

if __name__ == "__main__":
    chosen = [
        p for p in PARTS if p.__name__.removeprefix("measure_") in sys.argv or not sys.argv[1:]
    ]
    with tempfile.TemporaryDirectory() as name, progress.suppress_messages():
        print_table(["", "Ours / peer's", ""], (row for part in chosen for row in part(Path(name))))
