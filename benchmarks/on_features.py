"""The audit and the default method on cached features, in one process."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import Column
from benchmarks.scoring import Scores, compute_calibration, compute_scores
from coteach import Settings
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.config import DEFAULT_CONFIG, AuditConfig
from coteach.auditing.index import FeatureIndex
from coteach.config.readouts import OUTPUT
from coteach.config.settings import QUALITIES
from coteach.loaders.feeds import FEATURE_JITTER
from coteach.methods import Auto
from coteach.methods.base import Method
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FrozenMode
from coteach.training.store import Store


class Arrays(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    true_labels: np.ndarray
    test_features: np.ndarray
    test_true_labels: np.ndarray
    true_groups: np.ndarray | None = None  # which rows are copies of one scene


@functools.cache
def load_arrays(
    data: Column,
    backbone: tuple[str, int] = QUALITIES["default"],
    readouts: tuple[str, ...] = (OUTPUT,),
) -> Arrays:
    train, test = (data.load_features(split, backbone, readouts) for split in ("train", "test"))
    return Arrays(
        train, data.read_labels(), data.read_true_labels(), test, data.read_true_labels("test")
    )


def run_trial(
    data: Arrays,
    seed: int = 0,
    votes: Mapping[int, Sequence[int]] | None = None,
    config: AuditConfig = DEFAULT_CONFIG,
    method: type[Method] = Auto,
    jitter: float = FEATURE_JITTER,
) -> Scores:
    index, class_count = FeatureIndex.build(data.features, config), int(data.true_labels.max()) + 1
    auditor = LabelAuditor(config, seed).fit(
        index, data.labels, classes=range(class_count), votes=votes
    )
    trusted = np.zeros(len(data.labels), bool)
    labels = Labels(class_count, data.labels, data.labels[:0], auditor.groups_, trusted, auditor)
    mode = FrozenMode(index.scaled, index.scaling, jitter=jitter)
    model = fit_networks(mode, labels, Settings(seed=seed), Store(), method).model
    with torch.inference_mode():
        confidences, predicted = map(
            np.asarray, model(torch.from_numpy(data.test_features).float()).max(1)
        )
    wrong = data.labels != data.true_labels
    scores = compute_scores(
        predicted, data.test_true_labels, auditor.suspect_, auditor.p_wrong_, wrong
    )
    scores["test ECE"] = compute_calibration(confidences, predicted == data.test_true_labels)["ECE"]
    scores["confidence"] = 100 * confidences.mean()
    return scores | compute_calibration(auditor.p_wrong_, wrong)
