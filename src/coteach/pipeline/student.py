"""A student's targets: the audit's posterior, and the principal components of its features."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.scaling import MAX_SAMPLE_ROWS
from coteach.data.sources import Source
from coteach.methods.distillation import Distillation
from coteach.pipeline.embed import Embedding
from coteach.training.fit import Labels, TeacherTargets


class UnlabelledImages(NamedTuple):
    sources: list[Source]
    digests: list[bytes]
    features: np.ndarray  # unscaled
    probabilities: np.ndarray  # the teacher's


def add_teacher_targets(
    labels: Labels, embedding: Embedding, extra: UnlabelledImages | None
) -> Labels:
    """The rows of `extra` follow those of the training split."""
    assert labels.auditor is not None
    parts, posterior = [embedding.features["train"]], labels.auditor.posterior_
    if extra:
        count, weights = len(extra.sources), labels.sample_weights
        parts, posterior = [*parts, extra.features], np.r_[posterior, extra.probabilities]
        labels = replace(
            labels,
            training=np.r_[labels.training, np.full(count, -1)],
            groups=np.r_[labels.groups, labels.groups.max() + 1 + np.arange(count)],
            trusted=np.r_[labels.trusted, np.zeros(count, bool)],
            sample_weights=None if weights is None else np.pad(weights, (0, count), "mean"),
        )
    scaled = embedding.index.scaling.view_scaled(*parts)
    sample = scaled[np.arange(0, len(scaled), 1 + len(scaled) // MAX_SAMPLE_ROWS)]
    mean, width = sample.mean(0), Distillation.regressed_width
    components = np.linalg.eigh(np.cov(sample.T, dtype=np.float32))[1][:, ::-1][:, :width]
    components = np.pad(components, [(0, 0), (0, width - components.shape[1])])
    components /= ((sample - mean) @ components).std() + 1e-12
    features = np.concatenate([(scaled[b] - mean) @ components for b in list_blocks(len(scaled))])
    return replace(labels, teacher=TeacherTargets(posterior, features.astype(np.float32)))
