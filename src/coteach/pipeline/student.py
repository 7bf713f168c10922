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
from coteach.training.tags import TagLabels


class UnlabelledImages(NamedTuple):
    sources: list[Source]
    digests: list[bytes]
    features: np.ndarray  # unscaled
    probabilities: np.ndarray  # the teacher's


def add_teacher_targets[Kind: (Labels, TagLabels)](
    labels: Kind, embedding: Embedding, extra: UnlabelledImages | None
) -> Kind:
    """The rows of `extra` follow those of the training split."""
    parts: list[np.ndarray] = [embedding.features["train"]]
    posterior = labels.get_posterior()
    assert posterior is not None
    if extra:
        parts, posterior = [*parts, extra.features], np.r_[posterior, extra.probabilities]
        labels = labels.append_unlabelled(len(extra.sources))
    scaled = embedding.index.scaling.view_scaled(*parts)
    sample = scaled[np.arange(0, len(scaled), 1 + len(scaled) // MAX_SAMPLE_ROWS)]
    mean, width = sample.mean(0), Distillation.regressed_width
    components = np.linalg.eigh(np.cov(sample.T, dtype=np.float32))[1][:, ::-1][:, :width]
    components = np.pad(components, [(0, 0), (0, width - components.shape[1])])
    components /= ((sample - mean) @ components).std() + 1e-12
    features = np.concatenate([(scaled[b] - mean) @ components for b in list_blocks(len(scaled))])
    return replace(labels, teacher=TeacherTargets(posterior, features.astype(np.float32)))
