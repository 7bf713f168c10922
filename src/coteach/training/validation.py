"""Evaluation passes: the validation that selects epochs and k*, and those of epoch callbacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coteach.distributed.ranks import Inputs
from coteach.loaders.feeds import Feed
from coteach.models.k_star import count_correct_by_k, count_correct_tags_by_k, select_k_star
from coteach.models.network import Mask
from coteach.training.learner import NetworkLearner


class Validation(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray  # classes, or a matrix of tags
    every_epoch: bool = True  # Otherwise only after a phase's last, which is then the one kept.
    min_k_star: int = 1
    class_count: int | None = None  # of the leading outputs; by default all

    @property
    def metric_name(self) -> str:
        """Only held-out rows are scored every epoch. The others measure the training fit."""
        return "validation_accuracy" if self.every_epoch else "training_accuracy"


class Score(NamedTuple):
    accuracy: float
    k_star: int
    by_k: list[float]  # empty without Nested Dropout


def split_into_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def map_batches(function: Callable[[Inputs], Tensor], feed: Feed, rows: np.ndarray) -> Tensor:
    batches = split_into_batches(rows, feed.evaluation_batch)
    return torch.cat([function(batch.views[0]) for batch in feed.iterate_batches(batches)])


@torch.no_grad()
def validate_networks(
    learners: Sequence[NetworkLearner], feed: Feed, validation: Validation
) -> Score:
    """Scores the networks' mean logits, and sets their shared k*."""
    batches = split_into_batches(validation.rows, feed.evaluation_batch)
    parts, readable = [], []
    for rows, batch in zip(batches, feed.iterate_batches(batches), strict=True):
        parts.append(
            torch.stack([learner.compute_features(batch.views[0]) for learner in learners])
        )
        readable.append(batch.rows == rows)
    features, is_readable = torch.cat(parts, dim=1), np.concatenate(readable)
    if not is_readable.all():
        features = features[:, is_readable]
    labels = torch.from_numpy(validation.labels[is_readable]).to(features.device)
    classifiers = [learner.network.classifier for learner in learners]
    weights = torch.stack([classifier.weight for classifier in classifiers])
    bias = sum(
        (c.bias for c in classifiers if c.bias is not None), torch.zeros_like(weights[0, :, 0])
    )
    weights, bias = weights[:, : validation.class_count], bias[: validation.class_count]
    if learners[0].network.nested is None:
        logits = (features @ weights.mT).sum(0) + bias
        predicted = logits > 0 if labels.ndim == 2 else logits.argmax(1)
        return Score(float((predicted == labels).float().mean()), learners[0].network.k_star, [])
    count_correct = count_correct_tags_by_k if labels.ndim == 2 else count_correct_by_k
    correct = count_correct(features, weights, bias, labels)
    k_star = select_k_star(correct, validation.min_k_star)
    for learner in learners:
        assert learner.network.nested is not None
        learner.network.nested.k_star = k_star
    by_k = [count / max(len(labels), 1) for count in correct.tolist()]
    return Score(by_k[k_star - 1], k_star, by_k)


@dataclass(frozen=True)
class TrainingPass:
    """The implementation of the `Epoch` protocol."""

    learners: Sequence[NetworkLearner]
    feed: Feed
    sample_count: int
    number: int

    def compute_logits(self, network: int = 0) -> Tensor:
        learner = self.learners[network]
        return self._map_batches(
            lambda inputs: learner.predict(inputs, Mask(learner.network.k_star))
        )

    def compute_features(self, network: int = 0) -> Tensor:
        return self._map_batches(self.learners[network].compute_features)

    def _map_batches(self, function: Callable[[Inputs], Tensor]) -> Tensor:
        return map_batches(function, self.feed, np.arange(self.sample_count))
