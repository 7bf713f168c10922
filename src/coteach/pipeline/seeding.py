"""The first examples of declared classes, which their names find among the unlabelled images."""

import numpy as np

from coteach.auditing.arrays import list_blocks, normalise_norms
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.scaling import convert_to_float32
from coteach.data.dataset import Dataset
from coteach.errors import CoteachError, format_parameter

SEED_COUNT = 10  # for each class, less its labels


def seed_classes(
    dataset: Dataset, features: np.ndarray | None, names: np.ndarray | None
) -> np.ndarray:
    """Returns the training labels, with the unlabelled images that best match a name added to each
    class that has fewer than `SEED_COUNT`. `names` has a row for each class."""
    labels = dataset.train.labels.copy()
    counts = np.bincount(labels[labels >= 0], minlength=len(dataset.classes))
    if features is not None and names is not None:
        is_text = names.any(0)
        blocks = (convert_to_float32(features[b][:, is_text]) for b in list_blocks(len(features)))
        scores = np.concatenate([normalise_norms(block) @ names[:, is_text].T for block in blocks])
        scores = np.where(names.any(1), scores, -1)
        best, margins = scores.argmax(1), np.diff(np.sort(scores, 1)[:, -2:]).ravel()
        for label in np.flatnonzero(counts < SEED_COUNT):
            rows = np.flatnonzero((labels < 0) & (best == label))
            labels[rows[np.argsort(-margins[rows])[: SEED_COUNT - counts[label]]]] = label
    if len(np.unique(labels[labels >= 0])) < 2:
        raise CoteachError(
            f"{format_parameter('classes')} finds images for fewer than two classes. It needs "
            f"SigLIP 2 and names that describe the images ({format_parameter('class_description')}"
            "); otherwise label a few images of two classes"
        )
    return labels


def count_seeds(auditor: LabelAuditor, dataset: Dataset) -> int:
    """The rows that `auditor` was fitted on with a label that `dataset` lacks."""
    if not dataset.listing.declared_classes:
        return 0
    return int((~np.isnan(auditor.p_wrong_) & (dataset.train.labels < 0)).sum())
