"""What a checkpoint, a stage-1 file or a comparison's result depends on.

An identity is stored as JSON and hashed into directory names, so its keys, their order and the data
digest are part of the format.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from coteach.config.settings import Settings, list_settings
from coteach.config.validation import Stage
from coteach.data.dataset import Dataset
from coteach.data.tag_matrix import encode_tags
from coteach.errors import CoteachError, format_parameter

Identity = dict[str, Any]

# Every identity has these keys, in this order. Any other setting appears only when it is not at its
# default, so that adding a setting invalidates nothing.
FIXED_KEYS = (
    *("label_column", "image_column", "group_column", "encoding", "noise", "validation_share"),
    *("clean_validation", "quality", "backbone", "pretrained", "finetune", "image_size"),
    *("short_edge", "channels", "classifier_bias", "method", "seed", "sigma", "forget_rate"),
    *("dropout", "split_batch", "rank_channels", "audit", "optimizer", "batch_size", "epochs"),
    *("learning_rate", "backbone_rate", "weight_decay", "warmup_steps", "milestones", "decay"),
    *("freeze_batch_norm", "stage2_epochs", "stage2_learning_rate", "stage2_milestones"),
    *("schedule_scale", "flip", "pad", "balanced_subset", "precision"),
)
DATA_KEY, REGULARISER_KEY, POSTERIOR_TARGETS_KEY = "data", "regulariser", "taught by the audit"


def build_identity(settings: Settings, data: str) -> Identity:
    """`data` is the data's path or its digest."""
    changed = [
        field.name
        for field in fields(settings)
        if field.metadata.get("is_identity", True)
        and getattr(settings, field.name) != field.default
    ]
    names = [*FIXED_KEYS, *changed]
    return {name: getattr(settings, name) for name in names} | {DATA_KEY: data}


def build_stage1_identity(identity: Identity, regulariser: str, stage1_targets: str) -> Identity:
    later = list_settings(Stage.STAGE2)
    shared = {key: value for key, value in identity.items() if key not in later}
    return shared | {
        REGULARISER_KEY: regulariser,
        POSTERIOR_TARGETS_KEY: stage1_targets == "posterior",
    }


def compute_data_digest(dataset: Dataset, features: Mapping[str, np.ndarray] | None) -> str:
    """Covers all that training reads from the data. `features` is by split."""
    digest = hashlib.sha256(repr(list(dataset.classes)).encode())
    for split in ("train", "val"):
        samples = dataset.splits[split]
        digest.update(repr(dict(samples.votes)).encode())
        digest.update("\0".join(samples.names).encode())
        for values in (samples.labels, samples.trusted, samples.get_group_ids()):
            digest.update(values.tobytes())
        if samples.annotations or any(samples.rows.weights):
            digest.update(repr((samples.annotations, samples.rows.weights)).encode())
        if dataset.tags:
            digest.update(b"".join(part.tobytes() for part in encode_tags(dataset, split)))
        if features:
            digest.update(np.ascontiguousarray(features[split]).data)
    return digest.hexdigest()


def describe_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """The first difference between two identities; empty if there is none."""
    current = json.loads(json.dumps(current))
    for key in (*current, *stored):
        if stored.get(key) != current.get(key):
            if key == DATA_KEY:
                return "the images or their labels have changed"
            return f"{key} was {stored.get(key)}, and is now {current.get(key)}"
    return ""


def build_mismatch_error(directory: Path, difference: str) -> CoteachError:
    return CoteachError(
        f"{directory} holds a checkpoint from other settings ({difference}); repeat the original "
        f"run to resume it, or restart with {format_parameter('out')} and "
        f"{format_parameter('overwrite', True)}"
    )
