"""What fine-tuned networks learn from their held-out rows: a temperature and an outlier threshold.

Networks are overconfident on their training images, whose features also cluster too tightly.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.index import FeatureIndex
from coteach.auditing.isolation import select_evenly
from coteach.auditing.outlier_fitting import MAX_FITTED_ROWS, fit_outlier_model
from coteach.auditing.outliers import NoveltyModel
from coteach.loaders.feeds import Feed
from coteach.models.network import Mask
from coteach.training.learner import NetworkLearner
from coteach.training.validation import map_batches

MIN_THRESHOLD_ROWS = 10  # With n rows, at least 1 / (n + 1) of new images are marked.


class HeldOutResult(NamedTuple):
    logits: Tensor
    novelty: NoveltyModel | None


def assess_held_out(
    learners: Sequence[NetworkLearner],
    feed: Feed,
    rows: np.ndarray,
    posterior: np.ndarray,
    groups: np.ndarray,
    fits_novelty: bool = True,
) -> HeldOutResult:
    """`rows` are the held-out rows of `feed`; `posterior` and `groups` are of its training rows."""

    def compute_logits(learner: NetworkLearner) -> Tensor:
        mask = Mask(learner.network.k_star)
        return map_batches(lambda inputs: learner.predict(inputs, mask), feed, rows)

    logits = torch.stack(list(map(compute_logits, learners))).mean(0)
    logits = logits[:, : posterior.shape[1]].cpu()
    if len(rows) < MIN_THRESHOLD_ROWS or not fits_novelty:
        return HeldOutResult(logits, None)
    sample = select_evenly(np.arange(len(posterior)), MAX_FITTED_ROWS)
    features, held_out = (
        map_batches(learners[0].compute_trunk_features, feed, part).cpu().half().numpy()
        for part in (sample, rows)
    )
    index, classes = FeatureIndex.build(features), posterior[sample].argmax(1)
    model, _ = fit_outlier_model(
        index, classes, posterior[sample], classes, groups[sample], DEFAULT_CONFIG
    )
    if model is None:
        return HeldOutResult(logits, None)
    novelty = NoveltyModel(index.scaling, model)
    scores = novelty.compute_scores(held_out, logits.argmax(1).numpy())
    threshold = float(np.quantile(scores, 1 - DEFAULT_CONFIG.false_alarm_rate, method="weibull"))
    outliers = replace(model, novelty_threshold=threshold)
    return HeldOutResult(logits, replace(novelty, outliers=outliers))
