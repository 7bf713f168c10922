"""Every setting of a run, as one frozen object. The flags of `train` are made from it."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from coteach.config.readouts import AUTO
from coteach.config.validation import (
    Stage,
    check_group_pattern,
    define_setting,
    parse_noise,
    validate_setting,
)
from coteach.errors import UsageError, format_parameter
from coteach.urls import check_no_credentials, is_url

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
SIGLIP2_BASE = "vit_base_patch16_siglip_224.v2_webli"
MOBILENETV4_SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
BACKBONE_TITLES = {
    DINOV2_SMALL: "DINOv2 ViT-S",
    DINOV2_BASE: "DINOv2 ViT-B",
    SIGLIP2_BASE: "SigLIP 2",
    MOBILENETV4_SMALL: "MobileNetV4 small",
}
QUALITIES = {
    "fast": (DINOV2_SMALL, 140),
    "default": (DINOV2_SMALL, 196),
    "best": (DINOV2_BASE, 224),
}
NO_CASCADE = "none"
DISTILL = "distill"  # the method

Mode = Literal["frozen", "finetune"]


@dataclass(frozen=True)
class Settings:
    """Every setting of a run. Each field is described in `docs/settings.md` and by `--help`.

    A value of `None` is derived from the data, and a finished run stores the derived value.

    Raises:
        CoteachError: If a value has the wrong type, is out of bounds, or contradicts another.
    """

    label_column: str | None = define_setting(Stage.READ, None, "The table's column of labels.")
    image_column: str | None = define_setting(Stage.READ, None, "The table's column of images.")
    group_column: str | None = define_setting(
        Stage.INTERPRET,
        None,
        "Rows with the same value here (a patient, a product) are kept together.",
    )
    group_pattern: str | None = define_setting(
        Stage.INTERPRET,
        None,
        "A regular expression: images whose names it matches alike are kept together.",
    )
    annotator_column: str | None = define_setting(
        Stage.INTERPRET,
        None,
        "The table's column of who gave each label; by default one called annotator.",
    )
    weight_column: str | None = define_setting(
        Stage.PREPARE,
        None,
        "The table's column of each image's weight in training, for the method auto.",
    )
    multi_label: bool | None = define_setting(
        Stage.INTERPRET, None, "Each image has a set of tags; by default where a table shows that."
    )
    classes: str | None = define_setting(
        Stage.INTERPRET, None, "Classes that no image need have yet, such as cat,dog,fox."
    )
    class_order: str | None = define_setting(
        Stage.INTERPRET,
        None,
        "Ordered classes, such as grades, from first to last: mild,moderate,severe.",
    )
    class_weight: str | None = define_setting(
        Stage.STAGE2, None, "The cost of missing each class: balanced, or such as crack:5,dent:2."
    )
    image_directory: str | None = define_setting(
        Stage.READ,
        None,
        "Where a table's images are; by default they are looked for near it.",
        is_identity=False,
    )
    class_depth: int | None = define_setting(
        Stage.INTERPRET,
        None,
        "The level of the class directories, from 1, where the layout is ambiguous.",
        ge=1,
    )
    case_sensitive: bool | None = define_setting(
        Stage.INTERPRET, None, "Keep labels such as A and a apart; by default only in an alphabet."
    )
    box_orientation: Literal["auto", "stored", "upright"] = define_setting(
        Stage.INTERPRET,
        "auto",
        "Whether boxes on EXIF-rotated photos refer to the stored pixels or to the upright image.",
    )
    history: bool = define_setting(
        Stage.PREPARE,
        True,
        "Apply the project's review decisions on these images.",
        is_identity=False,
    )
    decisions: str | None = define_setting(
        Stage.PREPARE,
        None,
        "The project's file of decisions; by default the nearest coteach-decisions.csv.",
        is_identity=False,
    )
    encoding: str = define_setting(
        Stage.READ, "utf-8-sig", "The encoding of text tables and archives' names, such as cp1252."
    )
    noise: str | None = define_setting(
        Stage.PREPARE,
        None,
        "Inject noise into the training labels: symmetric:0.4 or asymmetric:0.3.",
    )
    validation_share: float = define_setting(
        Stage.STAGE1,
        0.1,
        "The share of training images held out when there is no val split.",
        le=0.5,
    )
    clean_validation: bool = define_setting(
        Stage.STAGE1,
        False,
        "Keep injected noise out of the held-out labels, as the CIFAR recipes do.",
    )
    expect_classes: int | None = define_setting(
        Stage.PREPARE,
        None,
        "Stop unless the data has this many classes; recipes set it.",
        ge=2,
        is_identity=False,
    )

    quality: Literal["fast", "default", "best"] = define_setting(
        Stage.FEATURES, "default", "Trade time for accuracy: sets the backbones and their budget."
    )
    time_limit: float | None = define_setting(
        Stage.FEATURES,
        None,
        "The seconds that the run may take, in place of the quality's budget.",
        ge=1,
        is_identity=False,
    )
    backbone: str | None = define_setting(
        Stage.FEATURES, None, "A timm model, a local weights file, paper-vgg19 or paper-resnet18."
    )
    audit_backbone: str | None = define_setting(
        Stage.PREPARE, None, "When fine-tuning, the audit's backbone; by default the quality's."
    )
    audit_image_size: int | None = define_setting(
        Stage.PREPARE, None, "When fine-tuning, the side of the audit's input.", ge=8, le=2048
    )
    readouts: str = define_setting(
        Stage.FEATURES,
        "auto",
        "The frozen features, such as output or 6:mean,9:max; auto chooses from the data.",
    )
    adapt: bool | None = define_setting(
        Stage.FEATURES,
        None,
        "Train copies of the backbone's upper blocks; the best quality does if it gains.",
        is_identity=False,
    )
    cascade: str = define_setting(
        Stage.FEATURES,
        "auto",
        "A large backbone for the uncertain images, or none; auto is the quality's.",
        is_identity=False,
    )
    cascade_share: float | None = define_setting(
        Stage.FEATURES,
        None,
        "The share of the images that the large backbone takes; by default from the budget.",
        ge=1e-4,
        le=1,
        is_identity=False,
    )
    class_names: bool = define_setting(
        Stage.FEATURES,
        True,
        "Use the meaning of the class names, as far as the labels bear it out.",
    )
    class_description: str | None = define_setting(
        Stage.FEATURES, None, "A phrase in place of a class's name, such as ng:cracked tile."
    )
    pretrained: bool = define_setting(
        Stage.PREPARE, True, "Start the backbone from its published weights."
    )
    finetune: bool = define_setting(
        Stage.PREPARE, False, "Train whole networks, not heads on features."
    )
    image_size: int | None = define_setting(
        Stage.FEATURES, None, "The side of the input, in pixels.", ge=8, le=2048
    )
    first_pass_size: int | None = define_setting(
        Stage.FEATURES,
        None,
        "The side to which the input is shrunk for the backbone; a cascade sees it whole.",
        ge=8,
        le=2048,
        is_identity=False,
    )
    short_edge: int | None = define_setting(
        Stage.FEATURES,
        None,
        "Resize the short edge to this and crop, instead of resizing both edges.",
        ge=8,
    )
    channels: int | None = define_setting(
        Stage.STAGE1, None, "K, the width of the head's hidden layer; 0 fine-tunes without one."
    )
    classifier_bias: bool = define_setting(Stage.STAGE1, True, "Give the last layer a bias.")

    method: str = define_setting(
        Stage.STAGE2, "auto", "auto, nested-coteaching, ce, or a rival method."
    )
    seed: int = define_setting(Stage.STAGE1, 0, "Seeds everything random.", le=2**31 - 1)
    sigma: float | None = define_setting(Stage.STAGE1, None, "The σ of Nested Dropout.", ge=0.01)
    forget_rate: float | None = define_setting(
        Stage.STAGE2,
        None,
        "λ, the share of a batch left out; by default the estimated noise.",
        le=0.99,
    )
    dropout: float = define_setting(
        Stage.STAGE1, 0.3, "The rate of ordinary dropout, where used.", le=0.99
    )
    split_batch: bool | None = define_setting(
        Stage.STAGE2,
        None,
        "The paper's stage 2 ranks half a batch each (default when fine-tuning).",
    )
    rank_channels: Literal["k-star", "all"] = define_setting(
        Stage.STAGE2, "k-star", "The channels with which the paper's stage 2 ranks a batch."
    )
    audit: bool = define_setting(
        Stage.STAGE2, True, "Look for wrong labels; write labels.csv and the report."
    )

    optimizer: Literal["adamw", "sgd"] = define_setting(
        Stage.STAGE1, "adamw", "SGD has momentum 0.9."
    )
    batch_size: int | None = define_setting(
        Stage.STAGE1, None, "Images per step, over all devices.", ge=2
    )
    epochs: int | None = define_setting(
        Stage.STAGE1, None, "The epochs of stage 1, or of a rival.", ge=1
    )
    learning_rate: float | None = define_setting(
        Stage.STAGE1, None, "The peak rate of stage 1.", ge=1e-12
    )
    backbone_rate: float | None = define_setting(
        Stage.STAGE1, None, "The backbone's learning rate, as a multiple of the head's."
    )
    weight_decay: float | None = define_setting(Stage.STAGE1, None, "Weight decay.")
    warmup_steps: int | None = define_setting(
        Stage.STAGE1, None, "Linear warm-up, before the epochs."
    )
    milestones: tuple[int, ...] | None = define_setting(
        Stage.STAGE1, None, "Epochs after which the rate drops, such as 50,75; else cosine decay."
    )
    decay: float = define_setting(Stage.STAGE1, 0.1, "The rate's factor at each milestone.", le=1)
    freeze_batch_norm: bool = define_setting(
        Stage.STAGE1, False, "Freeze batch norm in stage 1 too."
    )
    stage2_epochs: int | None = define_setting(Stage.STAGE2, None, "The epochs of stage 2.", ge=1)
    stage2_learning_rate: float | None = define_setting(
        Stage.STAGE2, None, "The rate of stage 2.", ge=1e-12
    )
    stage2_milestones: tuple[int, ...] | None = define_setting(
        Stage.STAGE2, None, "Stage 2's milestones."
    )
    schedule_scale: float = define_setting(
        Stage.STAGE1,
        1.0,
        "Multiply every epoch count, milestone and warm-up by this.",
        ge=1e-09,
        le=1000,
    )
    flip: bool = define_setting(Stage.STAGE1, True, "When fine-tuning, mirror images at random.")
    pad: int | None = define_setting(
        Stage.STAGE1, None, "When fine-tuning, pad by this and crop at random."
    )
    balanced_subset: int | None = define_setting(
        Stage.STAGE1,
        None,
        "Train on about this many images, the same number from each class.",
        ge=2,
    )

    device: Literal["auto", "cpu", "cuda", "mps"] = define_setting(
        Stage.FEATURES, "auto", "Where to compute.", is_identity=False
    )
    precision: Literal["auto", "int8", "bfloat16", "float16", "float32"] = define_setting(
        Stage.FEATURES, "auto", "The backbone's arithmetic."
    )
    compile: bool = define_setting(
        Stage.STAGE1, False, "When fine-tuning, use torch.compile.", is_identity=False
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, validate_setting(field, getattr(self, field.name)))
        for name in ("image_directory", "decisions", "backbone", "audit_backbone", "cascade"):
            if path := getattr(self, name):
                check_no_credentials(path)
                object.__setattr__(self, name, os.path.expanduser(path))
        if self.group_pattern:
            check_group_pattern(self.group_pattern, self.group_column)
        if self.noise:
            parse_noise(self.noise)
        if self.channels == 0 and self.mode == "frozen":
            raise UsageError(
                f"{format_parameter('channels')} must be at least 1 on frozen features"
            )
        for name, is_set, other in (
            ("adapt", self.adapt, "noise"),
            ("cascade", self.has_named_cascade, "noise"),
            ("adapt", self.adapt, "time_limit"),
            ("cascade_share", self.cascade_share, "time_limit"),
        ):
            if is_set and getattr(self, other):
                raise UsageError(
                    f"{format_parameter(name)} cannot be combined with {format_parameter(other)}"
                )
        if self.time_limit and self.method != (DISTILL if self.finetune else "auto"):
            raise UsageError(
                f"{format_parameter('time_limit')} is for the method auto on frozen features, "
                "and for distill"
            )
        if not self.finetune and (
            self.method == DISTILL or self.audit_backbone or self.audit_image_size
        ):
            raise UsageError(
                f"the method distill, {format_parameter('audit_backbone')} and "
                f"{format_parameter('audit_image_size')} need {format_parameter('finetune', True)}"
            )
        if self.precision == "int8" and self.mode == "finetune":
            raise UsageError(f"{format_parameter('precision', 'int8')} is for frozen features only")

    @property
    def mode(self) -> Mode:
        return "finetune" if self.finetune else "frozen"

    @property
    def has_named_cascade(self) -> bool:
        return self.cascade not in {AUTO, NO_CASCADE}

    @property
    def may_extend_features(self) -> bool:
        """False with injected noise, since the labels before it must not guide a choice."""
        is_open = self.readouts == AUTO and self.backbone is None
        return is_open and self.pretrained and not self.noise

    @property
    def may_adapt(self) -> bool:
        is_suited = self.may_extend_features and self.quality == "best" and not self.time_limit
        return is_suited if self.adapt is None else self.adapt

    def resolve_paths(self) -> Self:
        """Returns a copy whose `image_directory` is valid from any working directory."""
        directory = self.image_directory
        if directory and not is_url(directory):
            directory = os.path.abspath(directory)
        return replace(self, image_directory=directory)

    def get_backbone_and_size(self) -> tuple[str, int | None]:
        """A size of None means the backbone's default."""
        backbone, size = QUALITIES[self.quality]
        if self.backbone in (None, backbone):
            return backbone, self.image_size or size
        return str(self.backbone), self.image_size

    def get_feature_settings(self) -> Self:
        """The settings of the frozen features. When fine-tuning those serve the audit alone, so
        they do not depend on the network that is trained."""
        if not self.finetune:
            return self
        return replace(
            self,
            finetune=False,
            method="auto",
            backbone=self.audit_backbone,
            image_size=self.audit_image_size,
            audit_backbone=None,
            audit_image_size=None,
            short_edge=None,
            channels=None,
            pretrained=True,
            precision="auto",
            time_limit=None,
        )

    def get_values(self, *stages: Stage) -> dict[str, Any]:
        """The values of the settings that belong to `stages`, by name."""
        return {name: getattr(self, name) for name in list_settings(*stages)}


def list_settings(*stages: Stage) -> list[str]:
    """The names of the settings that belong to `stages`, in the order of the fields."""
    return [field.name for field in fields(Settings) if field.metadata["stage"] in stages]
