"""Accuracy, overall and by class."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from coteach.auditing.spot_check import Z_95, compute_wilson_interval
from coteach.data.dataset import Dataset
from coteach.storage.record import AccuracySummary, ClassAccuracy


class ClassScore(TypedDict):
    count: int
    accuracy: float  # recall
    precision: float | None  # None if the class was never predicted


class TagScore(TypedDict):
    count: int
    f1: float
    precision: float
    recall: float
    average_precision: float


class Difference(TypedDict):
    """This run's accuracy less another's, on the images that neither has seen."""

    estimate: float
    interval: tuple[float, float]  # 95%, for the choice of test images; a new seed adds to it
    count: int
    only_this_right: int
    only_other_right: int


class Mistake(TypedDict):
    image: str
    label: str
    predicted: str
    confidence: float


class Evaluation(TypedDict):
    """The result of `Run.evaluate`, as a dict that JSON can hold.

    Attributes:
        accuracy: On all `count` labelled and readable images, leaks included.
        balanced_accuracy: The mean of the classes' recalls.
        count: How many images were scored.
        per_class: The count, recall and precision of each class that has images.
        unseen_classes: Those that the run never trained on, whose images are all errors.
        unlabelled: How many images had no label.
        skipped: How many images could not be used.
        leaks: How many of `count` were trained on, or share a copy or a group with one that was.
        accuracy_without_leaks: None if every image is a leak.
        interval: The 95% interval of `accuracy_without_leaks`, or else of `accuracy`.
        reviewed: How many of `count` have a reviewed label.
        accuracy_on_given_labels: On the labels before any review.
        confusion: Counts by label and then by prediction, without the zeros.
        mean_absolute_error: In grades; None unless the classes are ordered.
        weighted_kappa: Cohen's, with quadratic weights; None unless the classes are ordered.
        mistakes: The misclassified images, the most confident first.
        difference: From the run given as `against`; None without one.
        mean_average_precision: For tags, without leaks; else None. An image then counts as right
            if all its tags are, and `per_class` and `confusion` are empty.
        per_tag: For tags, without leaks: the scores of each that some image has.
    """

    accuracy: float
    balanced_accuracy: float
    count: int
    per_class: dict[str, ClassScore]
    unseen_classes: list[str]
    unlabelled: int
    skipped: int
    leaks: int
    accuracy_without_leaks: float | None
    interval: tuple[float, float]
    reviewed: int
    accuracy_on_given_labels: float
    confusion: dict[str, dict[str, int]]
    mean_absolute_error: float | None
    weighted_kappa: float | None
    mistakes: list[Mistake]
    difference: Difference | None
    mean_average_precision: float | None
    per_tag: dict[str, TagScore]


def score_predictions(
    dataset: Dataset,
    split: str,
    predicted: np.ndarray,
    is_leak: np.ndarray,
    is_by_class: bool = True,
) -> Evaluation:
    """−1 marks an unreadable image in `predicted`."""
    samples, unseen = dataset.splits[split], dataset.unseen
    labels, names = samples.labels, [*dataset.classes, *unseen]
    is_scored = (labels >= 0) & (predicted >= 0)
    expected, actual = labels[is_scored], predicted[is_scored]
    per_class = _score_classes(expected, actual, names) if is_by_class else {}
    is_correct_without_leaks = (labels == predicted)[is_scored & ~is_leak]
    headline = is_correct_without_leaks if len(is_correct_without_leaks) else expected == actual
    confusion: dict[str, dict[str, int]] = {}
    pairs = Counter(zip(expected, actual, strict=True) if is_by_class else ())
    for (label, prediction), count in sorted(pairs.items()):
        confusion.setdefault(names[label], {})[names[prediction]] = count
    is_graded = (expected < len(dataset.classes)) & dataset.listing.is_ordered
    grade_scores = _score_grades(expected[is_graded], actual[is_graded])
    given = np.where(samples.original >= 0, samples.original, labels)[is_scored]
    return Evaluation(
        accuracy=float((expected == actual).mean()),
        balanced_accuracy=_compute_balanced_accuracy(per_class),
        count=len(expected),
        per_class=per_class,
        unseen_classes=[name for name in unseen if name in per_class],
        unlabelled=int(((labels < 0) & (predicted >= 0)).sum()),
        skipped=int((predicted < 0).sum()),
        leaks=int((is_scored & is_leak).sum()),
        accuracy_without_leaks=float(is_correct_without_leaks.mean())
        if len(is_correct_without_leaks)
        else None,
        interval=compute_wilson_interval(int(headline.sum()), len(headline))[1:],
        reviewed=int(samples.trusted[is_scored].sum()),
        accuracy_on_given_labels=float((given == actual).mean()),
        confusion=confusion,
        mean_absolute_error=grade_scores[0],
        weighted_kappa=grade_scores[1],
        mistakes=[],
        difference=None,
        mean_average_precision=None,
        per_tag={},
    )


def score_tags(
    given: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray, names: Sequence[str]
) -> dict[str, TagScore]:
    """Leaves out the unknown pairs, which are −1 in `given`."""
    from sklearn.metrics import average_precision_score

    scores = {}
    for name, column, values, threshold in zip(
        names, given.T, probabilities.T, thresholds, strict=True
    ):
        is_true, values = column[column >= 0] > 0, values[column >= 0]
        if count := int(is_true.sum()):
            hit_count, predicted_count = (
                int((is_true & (values >= threshold)).sum()),
                int((values >= threshold).sum()),
            )
            scores[name] = TagScore(
                count=count,
                f1=2 * hit_count / (count + predicted_count),
                precision=hit_count / max(predicted_count, 1),
                recall=hit_count / count,
                average_precision=float(average_precision_score(is_true, values)),
            )
    return scores


def summarise_accuracy(
    labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> AccuracySummary | None:
    """Scores the rows where neither array is −1. Returns None if there is no such row."""
    if not (is_scored := (labels >= 0) & (predicted >= 0)).any():
        return None
    expected, actual = labels[is_scored], predicted[is_scored]
    per_class = _score_classes(expected, actual, names)
    return AccuracySummary(
        count=len(expected),
        accuracy=float((expected == actual).mean()),
        balanced_accuracy=_compute_balanced_accuracy(per_class),
        per_class={name: ClassAccuracy(c["count"], c["accuracy"]) for name, c in per_class.items()},
    )


def compare_runs(is_right: np.ndarray, is_other_right: np.ndarray) -> Difference:
    """The interval is Agresti and Min's (2005), for paired proportions."""
    gained, lost = int((is_right & ~is_other_right).sum()), int((~is_right & is_other_right).sum())
    count = len(is_right)
    centre = (gained - lost) / (count + 2)
    radius = Z_95 * (gained + lost + 1 - (gained - lost) * centre) ** 0.5 / (count + 2)
    return Difference(
        estimate=(gained - lost) / count,
        interval=(max(centre - radius, -1), min(centre + radius, 1)),
        count=count,
        only_this_right=gained,
        only_other_right=lost,
    )


def _score_classes(
    expected: np.ndarray, actual: np.ndarray, names: Sequence[str]
) -> dict[str, ClassScore]:
    counts, predicted_counts, correct_counts = (
        np.bincount(values, minlength=len(names)).tolist()
        for values in (expected, actual, expected[expected == actual])
    )
    return {
        name: ClassScore(
            count=count,
            accuracy=correct_count / count,
            precision=correct_count / predicted_count if predicted_count else None,
        )
        for name, count, predicted_count, correct_count in zip(
            names, counts, predicted_counts, correct_counts, strict=True
        )
        if count
    }


def _compute_balanced_accuracy(per_class: dict[str, ClassScore]) -> float:
    return sum(score["accuracy"] for score in per_class.values()) / max(len(per_class), 1)


def _score_grades(expected: np.ndarray, actual: np.ndarray) -> tuple[float | None, float | None]:
    if not len(expected):
        return None, None
    by_chance = expected.var() + actual.var() + (expected.mean() - actual.mean()) ** 2
    kappa = float(1 - ((expected - actual) ** 2).mean() / by_chance) if by_chance else None
    return float(np.abs(expected - actual).mean()), kappa
