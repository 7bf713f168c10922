"""A student's settings: its teacher's for the data and the audit, and its own for training."""

from collections.abc import Mapping
from typing import Any

from coteach.config.loading import parse_settings
from coteach.config.settings import DISTILL, MOBILENETV4_SMALL, Settings, list_settings
from coteach.config.validation import Stage
from coteach.errors import UsageError, format_parameter

DEFAULT_IMAGE_SIZE = 128  # of the default backbone
STUDENT_SETTINGS = (
    *("backbone", "image_size", "pretrained", "time_limit", "epochs", "batch_size"),
    *("learning_rate", "weight_decay", "flip", "validation_share", "seed"),
    *("device", "precision", "compile"),
)


def build_student_settings(teacher: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    """`teacher` holds the settings that the teacher's user set."""
    own = parse_settings(overrides)
    if foreign := [name for name in own if name not in STUDENT_SETTINGS]:
        raise UsageError(f"{format_parameter(foreign[0])} is a setting of train, not of distill")
    shared = {*list_settings(*(s for s in Stage if s <= Stage.FEATURES)), "class_weight"}
    shared = shared - {*STUDENT_SETTINGS, "short_edge"} | {"seed"}
    values = {name: value for name, value in teacher.items() if name in shared}
    if not teacher.get("finetune"):
        values |= {f"audit_{name}": teacher.get(name) for name in ("backbone", "image_size")}
    if own.setdefault("backbone", MOBILENETV4_SMALL) == MOBILENETV4_SMALL:
        own.setdefault("image_size", DEFAULT_IMAGE_SIZE)
    values |= {"finetune": True, "method": DISTILL, "flip": False}
    return Settings(**values | own)
