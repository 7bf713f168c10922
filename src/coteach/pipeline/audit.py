"""The audit of the training labels."""

import numpy as np

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.index import FeatureIndex
from coteach.auditing.inputs import encode_groups
from coteach.config import limits
from coteach.data.dataset import Dataset
from coteach.errors import CoteachError, format_parameter
from coteach.progress import logger, start_step


def audit_labels(
    dataset: Dataset,
    index: FeatureIndex | None,
    seed: int,
    probabilities: np.ndarray | None = None,
    class_embeddings: np.ndarray | None = None,
) -> LabelAuditor:
    check_auditable(dataset)
    logger.info("Looking for wrong labels.")
    start_step("Looking for wrong labels")
    train = dataset.train
    return LabelAuditor(seed=seed).fit(
        index,
        train.labels,
        train.get_group_ids(),
        probabilities=probabilities,
        classes=range(len(dataset.classes)),
        class_embeddings=class_embeddings,
        ordered=dataset.listing.is_ordered,
        votes=train.votes,
        annotations=train.annotations,
        trusted=train.trusted,
        original_labels=train.original,
    )


def check_auditable(dataset: Dataset) -> None:
    row_count, class_count = len(dataset.train), len(dataset.outputs)
    if row_count * class_count > limits.MAX_AUDIT_CELLS:
        alternative = {"audit": False, "method": "nested-coteaching", "forget_rate": 0.2}
        raise CoteachError(
            f"{row_count:,} images × {class_count:,} classes is over the audit's limit of "
            f"{limits.MAX_AUDIT_CELLS:,}; pass "
            + " ".join(format_parameter(name, value) for name, value in alternative.items())
        )
    name = "group_column" if "group" in dataset.listing.columns else "group_pattern"
    encode_groups(dataset.train.get_group_ids(), format_parameter(name))


def log_first_estimate(auditor: LabelAuditor) -> None:
    if auditor.informed_:
        rate, low, high = auditor.noise_interval_
        logger.info(
            f"A first estimate: about {rate:.0%} of the labels look wrong "
            f"({low:.0%} to {high:.0%})."
        )
