"""Results against the answer key."""

from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score, balanced_accuracy_score, f1_score

import coteach
from benchmarks.common import Column

Scores = dict[str, float]


def compute_scores(
    predicted: np.ndarray,
    test_true_labels: np.ndarray,
    flags: np.ndarray,
    ranking: np.ndarray,
    wrong: np.ndarray,
) -> Scores:
    """In percent. F1 and AP mean nothing where no label is wrong."""
    return {
        "accuracy": 100 * (predicted == test_true_labels).mean(),
        "balanced": 100 * balanced_accuracy_score(test_true_labels, predicted),
        "F1": 100 * f1_score(wrong, flags) if wrong.any() else np.nan,
        "AP": 100 * average_precision_score(wrong, ranking) if wrong.any() else np.nan,
        "flagged": 100 * flags.mean(),
    }


def compute_calibration(p_wrong: np.ndarray, wrong: np.ndarray) -> Scores:
    bins = np.minimum((10 * p_wrong).astype(int), 9)
    error = np.abs(np.bincount(bins, p_wrong - wrong)).sum() / len(wrong)
    return {"estimate": 100 * p_wrong.mean(), "true": 100 * wrong.mean(), "ECE": error}


def predict_from_features(run: coteach.Run, features: np.ndarray) -> np.ndarray:
    """The run's classes for cached features, which spares running its backbone again."""
    with torch.inference_mode():
        return run.module()[1](torch.from_numpy(features).float()).argmax(1).numpy()


def score_run(directory: Path, data: Column) -> Scores:
    run = coteach.load(directory)
    by_name = {row.image: row for row in run.labels}
    rows = [by_name[name] for name in data.read("train").train.names]
    flags, p_wrong = np.array([r.suspect for r in rows]), np.array([r.p_wrong for r in rows])
    wrong = data.read_labels() != data.read_true_labels()
    predicted = predict_from_features(run, data.load_run_features("test", run.directory))
    return compute_scores(
        predicted, data.read_true_labels("test"), flags, p_wrong, wrong
    ) | compute_calibration(p_wrong, wrong)


def score_peer(answers_file: Path, data: Column) -> Scores:
    """The peer is scored by the better of its two models. The first is plain regression."""
    saved, wrong = np.load(answers_file), data.read_labels() != data.read_true_labels()
    both = [
        compute_scores(p, data.read_true_labels("test"), saved["flags"], saved["ranking"], wrong)
        for p in saved["predicted"]
    ]
    return max(both, key=lambda scores: scores["accuracy"]) | {"plain": both[0]["accuracy"]}


def average_scores(runs: list[Scores]) -> Scores:
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
