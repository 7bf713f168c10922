"""The audit alone, beside the same-features peer, on the cases of `audit_cases`."""

import argparse
from collections.abc import Iterator

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import cross_val_predict

from benchmarks import peer
from benchmarks.audit_cases import DEVELOPMENT, SET_ASIDE, Cases
from benchmarks.common import Stopwatch, print_table
from benchmarks.on_features import Arrays
from coteach import LabelAuditor

SEED_COUNT, REVIEWED_COUNT = 3, 50
HEADER = [
    *("Ours / peer's", "F1", "Best cut", "AP", "AP from its probabilities", "Flagged"),
    *("Most in a class", "Stable", "True noise", "Estimate", "After review", "Speed"),
]


def compute_best_f1(is_wrong: np.ndarray, ranking: np.ndarray) -> float:
    precision, recall, _ = precision_recall_curve(is_wrong, ranking)
    return float((2 * precision * recall / (precision + recall + 1e-12)).max())


def format_percents(*shares: object) -> str:
    """Format the mean of each share, which is one value or one for each seed."""
    return " / ".join(f"{100 * np.mean(share):.1f}" for share in shares)


def measure_case(data: Arrays) -> list[object]:
    labels, is_wrong = data.labels, data.labels != data.true_labels
    with Stopwatch() as our_time:
        auditors = [LabelAuditor(seed=s).fit(data.features, labels) for s in range(SEED_COUNT)]
    with Stopwatch() as peer_time:
        features = peer.normalise_features(data.features, data.features.mean(0, dtype=np.float32))
        search, cleaner = peer.fit_models(features, labels, 0)
    issues = cleaner.get_label_issues()
    flags = np.array([auditor.suspect_ for auditor in auditors])
    rankings = [auditor.p_wrong_ for auditor in auditors]
    detection = [""] * 4
    if is_wrong.any():
        model = search.best_estimator_
        probabilities = cross_val_predict(
            model, features, labels, method="predict_proba", n_jobs=-1
        )
        given = LabelAuditor().fit(None, labels, probabilities=probabilities).p_wrong_
        *results, baseline, given_result, given_baseline = (
            average_precision_score(is_wrong, ranking)
            for ranking in (
                *rankings,
                -issues["label_quality"],
                given,
                -get_label_quality_scores(labels, probabilities),
            )
        )
        detection = [
            format_percents(
                [f1_score(is_wrong, seed_flags) for seed_flags in flags],
                f1_score(is_wrong, issues["is_label_issue"]),
            ),
            format_percents([compute_best_f1(is_wrong, ranking) for ranking in rankings]),
            format_percents(results, baseline),
            format_percents(given_result, given_baseline),
        ]
    if data.true_groups is not None and is_wrong.any():
        grouped = LabelAuditor().fit(data.features, labels, data.true_groups).suspect_
        detection[0] += f"; with groups {format_percents(f1_score(is_wrong, grouped))}"
    estimate, low, high = 100 * np.mean([auditor.noise_interval_ for auditor in auditors], 0)
    for auditor in auditors:
        rows = np.argsort(-auditor.p_wrong_)[:REVIEWED_COUNT]
        auditor.update(dict(zip(rows.tolist(), data.true_labels[rows].tolist(), strict=True)))
    return [
        *detection,
        format_percents(flags, issues["is_label_issue"]),
        ""
        if is_wrong.any()
        else format_percents((np.bincount(labels, flags.mean(0)) / np.bincount(labels)).max()),
        f"{100 * flags.all(0).sum() / flags.any(0).sum():.0f}" if flags.any() else "",
        format_percents(is_wrong),
        f"{estimate:.1f} ({low:.1f} to {high:.1f})",
        format_percents([auditor.noise_rate_ for auditor in auditors]),
        f"{SEED_COUNT * peer_time.seconds / our_time.seconds:.1f}×",
    ]


def measure_rows(cases: Cases, prefixes: tuple[str, ...]) -> Iterator[list[object]]:
    for name, load in cases.items():
        if name.startswith(prefixes):
            yield [name, *measure_case(load())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="prefixes of the cases to run")
    parser.add_argument("--set-aside", action="store_true", help="the cases that guide no default")
    arguments = parser.parse_args()
    cases = SET_ASIDE if arguments.set_aside else DEVELOPMENT
    print_table(HEADER, measure_rows(cases, tuple(arguments.names)))
