"""The kind of target: one class, or a set of tags. It owns the decision rule and the metrics.

Its encoding is in `data/tag_matrix.py`, and its loss in `methods/tags.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coteach.config.spec import ModelSpec
from coteach.data.dataset import Dataset
from coteach.data.tag_matrix import encode_tags
from coteach.data.tags import format_tags
from coteach.pipeline.evaluate import Evaluation, score_predictions, score_tags


class Verdict(NamedTuple):
    label: str
    confidence: float
    tags: tuple[str, ...] = ()


class Correctness(NamedTuple):
    is_scored: np.ndarray
    is_right: np.ndarray


class ClassTarget:
    """A prediction is a class index, or −1 for an unreadable image."""

    def allocate_predictions(self, count: int) -> np.ndarray:
        return np.full(count, -1)

    def reduce_outputs(self, probabilities: np.ndarray) -> np.ndarray:
        """Maps the model's outputs, along the last axis, to predictions."""
        return np.asarray(probabilities.argmax(-1))

    def decide(self, probabilities: np.ndarray, names: Sequence[str]) -> Verdict:
        return Verdict(names[int(probabilities.argmax())], float(probabilities.max()))

    def judge(self, dataset: Dataset, split: str, predicted: np.ndarray) -> Correctness:
        labels = dataset.splits[split].labels
        return Correctness((labels >= 0) & (predicted >= 0), labels == predicted)

    def score(
        self, dataset: Dataset, split: str, predicted: np.ndarray, is_leak: np.ndarray
    ) -> Evaluation:
        return score_predictions(dataset, split, predicted, is_leak)


@dataclass(frozen=True)
class TagTarget:
    """A prediction is each tag's probability, or −1 for an unreadable image."""

    thresholds: np.ndarray

    def allocate_predictions(self, count: int) -> np.ndarray:
        return np.full((count, len(self.thresholds)), -1, np.float32)

    def reduce_outputs(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def decide(self, probabilities: np.ndarray, names: Sequence[str]) -> Verdict:
        """The confidence is that of the least certain tag."""
        is_present = probabilities >= self.thresholds
        tags = tuple(names[index] for index in np.flatnonzero(is_present).tolist())
        confidence = np.where(is_present, probabilities, 1 - probabilities).min()
        return Verdict(format_tags(tags), float(confidence), tags)

    def judge(self, dataset: Dataset, split: str, predicted: np.ndarray) -> Correctness:
        """An image is right if every tag that is known is right."""
        given = encode_tags(dataset, split).given
        is_right = ((predicted >= self.thresholds) == given) | (given < 0)
        return Correctness((given >= 0).any(1) & (predicted[:, 0] >= 0), is_right.all(1))

    def score(
        self, dataset: Dataset, split: str, predicted: np.ndarray, is_leak: np.ndarray
    ) -> Evaluation:
        is_scored, is_right = self.judge(dataset, split, predicted)
        labels, given = dataset.splits[split].labels, encode_tags(dataset, split).given
        # As classes, an image is predicted as its own set of tags or as another.
        as_sets = np.where(is_right, labels, (labels + 1) % max(len(dataset.classes), 2))
        result = score_predictions(dataset, split, np.where(is_scored, as_sets, -1), is_leak, False)
        rows = is_scored & ~is_leak if (is_scored & ~is_leak).any() else is_scored
        per_tag = score_tags(given[rows], predicted[rows], self.thresholds, dataset.tags)
        result["per_tag"], precisions = per_tag, [s["average_precision"] for s in per_tag.values()]
        result["mean_average_precision"] = sum(precisions) / max(len(precisions), 1)
        result["balanced_accuracy"] = sum(s["recall"] for s in per_tag.values()) / max(
            len(per_tag), 1
        )
        return result


def get_target(spec: ModelSpec) -> ClassTarget | TagTarget:
    return TagTarget(np.array(spec.thresholds)) if spec.thresholds else ClassTarget()
