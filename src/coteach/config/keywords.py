"""The fields of `Settings` as typed keyword arguments. A test keeps the two in step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict


class SettingKeywords(TypedDict, total=False):
    label_column: str | None
    image_column: str | None
    group_column: str | None
    group_pattern: str | None
    annotator_column: str | None
    weight_column: str | None
    multi_label: bool | None
    classes: str | Sequence[str] | None
    class_order: str | Sequence[str] | None
    class_weight: str | Mapping[str, float] | None
    image_directory: str | Path | None
    class_depth: int | None
    case_sensitive: bool | None
    box_orientation: Literal["auto", "stored", "upright"]
    history: bool
    decisions: str | Path | None
    encoding: str
    noise: str | None
    validation_share: float
    clean_validation: bool
    expect_classes: int | None
    quality: Literal["fast", "default", "best"]
    time_limit: float | None
    backbone: str | Path | None
    audit_backbone: str | Path | None
    audit_image_size: int | None
    readouts: str
    adapt: bool | None
    cascade: str | Path
    cascade_share: float | None
    class_names: bool
    class_description: str | Mapping[str, str] | None
    pretrained: bool
    finetune: bool
    image_size: int | None
    first_pass_size: int | None
    short_edge: int | None
    channels: int | None
    classifier_bias: bool
    method: str
    seed: int
    sigma: float | None
    forget_rate: float | None
    dropout: float
    split_batch: bool | None
    rank_channels: Literal["k-star", "all"]
    audit: bool
    optimizer: Literal["adamw", "sgd"]
    batch_size: int | None
    epochs: int | None
    learning_rate: float | None
    backbone_rate: float | None
    weight_decay: float | None
    warmup_steps: int | None
    milestones: Sequence[int] | None
    decay: float
    freeze_batch_norm: bool
    stage2_epochs: int | None
    stage2_learning_rate: float | None
    stage2_milestones: Sequence[int] | None
    schedule_scale: float
    flip: bool
    pad: int | None
    balanced_subset: int | None
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Literal["auto", "int8", "bfloat16", "float16", "float32"]
    compile: bool
