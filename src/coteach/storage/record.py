"""`run.json`: everything about a finished run but its weights and its rows.

Field names are the stored keys. To rename a field, keep its key with `msgspec.field(name=…)`.
"""

import json
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from coteach.config.loading import load_settings, parse_settings
from coteach.config.readouts import OUTPUT
from coteach.config.spec import ModelSpec
from coteach.data.deep_images import Kind, ValueRange
from coteach.data.images import Preprocessing

ValidationSource = Literal["val split", "held-out labels", "audit", "training labels"]


class InputShape(Struct, frozen=True, omit_defaults=True):
    size: Annotated[int, Meta(ge=8, le=2048)]
    short_edge: int | None
    value_ranges: dict[Kind, ValueRange] = {}  # black and white, in images of more than 8 bits

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing) -> Self:
        return cls(preprocessing.size, preprocessing.short_edge, dict(preprocessing.value_ranges))

    def to_preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, self.short_edge, tuple(self.value_ranges.items()))


class DataSummary(Struct, frozen=True):
    path: str
    layout: str
    columns: dict[str, str]
    images: dict[str, int]  # used, by split
    skipped: int
    merged_spellings: dict[str, list[str]]
    unseen_classes: list[str]
    unmatched_corrections: list[str]
    has_digests: bool  # False in format 1
    case_sensitive: bool = False
    decisions: int = 0  # that were applied
    has_images: bool = True
    is_ordered: bool = False
    outdated_decisions: list[str] = []  # images whose decision answered other labels
    relative_path: str | None = None  # from the run directory; None for a URL
    unreadable: int = 0  # of `skipped`: missing or damaged
    unjudged: int = 0  # of `images` and of `skipped`, in an audit: absent from `labels.csv`


class DecisionSummary(Struct, frozen=True):
    """The project's log, and what became of its decisions in this run."""

    path: str
    relative_path: str | None  # from the run directory
    changed_images: list[str] = []  # that have replaced a decided image
    other_task_count: int = 0
    absent_count: int = 0  # on images that are not in the data
    # By split, the given labels that a decision replaces, and those whose image it drops.
    corrected_counts: dict[str, int] = {}
    dropped_counts: dict[str, int] = {}
    # Without the decisions, where an audit found that they could hide a leak or a wrong label.
    given_leak_count: int = 0
    given_noise_rates: dict[str, float] = {}


MIN_RELIABILITY = 0.5  # Up to this `class_reliability`, a class's labels count as not judged.


class ClassFaultRecord(Struct, frozen=True):
    kind: Literal["same", "block"]
    label: str
    other: str
    count: int


class AnnotatorRecord(Struct, frozen=True):
    name: str
    votes: int
    accuracy: float
    interval: tuple[float, float]
    confusions: list[tuple[str, str, int]]  # (true class, their label, count)

    def format_confusions(self) -> str:
        return ", ".join(f"{true} as {label} ×{count}" for true, label, count in self.confusions)


class ClassAccuracy(Struct, frozen=True):
    count: int
    accuracy: float  # recall


class AccuracySummary(Struct, frozen=True):
    count: int
    accuracy: float
    balanced_accuracy: float
    per_class: dict[str, ClassAccuracy]  # without the classes that have no image


class TagSummary(Struct, frozen=True):
    """The counts of mistakes are expected values, over the rows that the noise rate covers."""

    name: str
    count: int
    missing: float
    spurious: float
    suspects: int
    held_out_auc: float | None  # against the given tags; None without both kinds of image


class SplitSummary(Struct, frozen=True):
    """Of labels that the auditor was not fitted on."""

    images: int
    noise_rate: float
    suspects: int
    drift: float  # how often an image is more outlying than a fitted one; 0.5 means no drift
    has_drifted: bool
    unlabelled: int = 0  # of `images`


class FeatureSource(Struct, frozen=True):
    """What gives the features that the run's auditor takes."""

    backbone: str
    size: int
    short_edge: int | None
    precision: str
    pretrained: bool
    readouts: tuple[str, ...]
    cascade: str | None = None
    is_adapted: bool = False


class AuditSummary(Struct, frozen=True):
    noise_rate: float
    suspects: int
    held_out_accuracy: float  # against the given labels, wrong ones included
    outliers: int
    unlabelled: int
    reviewed: int
    conflicting_duplicates: int
    leaks: int  # equal to `leaked_images`; before format 3, the training images in those sets
    split_votes: int
    is_instance_dependent: bool = msgspec.field(name="mistakes_follow_the_image")
    informed: bool = True  # False if the features did not predict the labels
    noise_interval: tuple[float, float] | None = None
    class_reliability: list[float] = []
    class_faults: list[ClassFaultRecord] = []
    name_matches: dict[str, str] = {}  # by label: the other class whose name its images match
    annotators: list[AnnotatorRecord] = []
    splits: dict[str, SplitSummary] = {}
    unfamiliar: int = 0
    leaked_images: int = 0  # in val and test; with a reference run, also copies of its images
    reference_run: str | None = None
    features: FeatureSource | None = None  # None if the user gave the arrays
    held_out_score: AccuracySummary | None = None  # `held_out_accuracy` in detail
    finding_counts: dict[str, int] = {}  # of `Findings.group_by_finding`, over every split
    seeded: int = 0  # unlabelled images that the audit learned from, under their names' labels
    tags: list[TagSummary] = []  # The other figures then count images with any wrong tag.

    def get_noise_rates(self) -> dict[str, float]:
        rates = {name: split.noise_rate for name, split in self.splits.items()}
        return rates if self.reference_run else {"train": self.noise_rate} | rates

    @property
    def has_labels(self) -> bool:
        """False for a batch of unlabelled images, and while the class names supply labels."""
        image_count = sum(split.images for split in self.splits.values())
        return self.unlabelled < image_count if self.reference_run else not self.seeded

    @property
    def has_noise_estimate(self) -> bool:
        return self.informed and self.has_labels

    @property
    def total_suspect_count(self) -> int:
        """Counts every split. A batch's `suspects` already includes its splits."""
        splits = () if self.reference_run else self.splits.values()
        return self.suspects + sum(split.suspects for split in splits)


class Leaks(Struct, frozen=True):
    """Of the test split, or else of the val split."""

    count: int
    other_count: int
    other_accuracy: float | None  # None if every image is a leak


class Metrics(Struct, frozen=True):
    validation_accuracy: float
    validated_on: ValidationSource
    accuracy_by_k: list[float]
    test_accuracy: float | None
    features_computed: int
    seconds: float
    leaks: Leaks | None = None
    reviewed_test_count: int = 0
    given_test_accuracy: float | None = None  # on the labels before review
    score: AccuracySummary | None = None  # on `scored_split`, without its leaks
    mean_average_precision: float | None = None  # likewise, for tags

    @property
    def scored_split(self) -> str | None:
        if self.test_accuracy is not None:
            return "test"
        return "val" if self.validated_on == "val split" else None


class ModelFigures(Struct, frozen=True):
    accuracy: float | None
    megabytes: float | None  # as exported by default; None without a graph
    milliseconds: float | None  # for one image on one core


class DistillationSummary(Struct, frozen=True):
    """A student beside its teacher, on `count` images of `split` that neither was trained on."""

    teacher_run: str
    teacher: ModelFigures
    student: ModelFigures
    split: str  # For "train", the images are held out, and the teacher's predictions the audit's.
    count: int
    difference_interval: tuple[float, float] | None  # of the student's accuracy less the teacher's
    unlabelled_count: int  # that were added to the run's images


class Record(Struct, frozen=True):
    format_version: int
    classes: list[str]
    preprocessing: InputShape
    architecture: str
    k_star: int
    model: ModelSpec | None  # None for an audit alone
    settings: dict[str, Any]
    given_settings: dict[str, Any]  # those that the user set
    data: DataSummary
    audit: AuditSummary | None
    metrics: Metrics | None
    graph_sha256: str | None  # None if the model could not be converted to ONNX
    graph_data_sha256: str | None  # None unless the graph has external data
    versions: dict[str, str]
    readouts: tuple[str, ...] = (OUTPUT,)  # of the frozen backbone
    cascade: str | None = None  # the large backbone
    outlier_threshold: float | None = None  # None if the model has no outlier score
    is_adapted: bool = False
    decisions: DecisionSummary | None = None  # None before format 3
    first_pass_size: int | None = None  # None if the run has no `plan.npz`
    cascade_share: float | None = None
    class_name_share: float = 0  # of the audit's classifiers, before the labels adjust it
    distillation: DistillationSummary | None = None

    def __post_init__(self) -> None:
        parse_settings(self.given_settings)
        load_settings(**self.settings)
        is_mismatch = self.model and len(self.classes) != self.model.class_count
        if "train" not in self.data.images or is_mismatch:
            raise ValueError("it describes no possible model")

    @property
    def is_multi_label(self) -> bool:
        return bool(self.settings.get("multi_label"))

    def format_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=1, ensure_ascii=False) + "\n"
