"""The interface of a method: a list of phases, each with a loss and optional epoch callbacks.

A loss receives the global batch. It passes the inputs to a network, or indexes them to get a
tensor. The training loop handles devices, ranks and files.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from coteach.config.plan import DefaultHyperparameters, Plan, Schedule
from coteach.config.settings import Mode, Settings
from coteach.config.spec import Regulariser
from coteach.distributed.ranks import Inputs
from coteach.models.network import ALL_CHANNELS, Mask

Weights = dict[str, Tensor]
MAX_FEW_CLASSES = 32


class Learner(Protocol):
    """One network in training."""

    @property
    def k_star(self) -> int | Tensor: ...

    def __call__(
        self, inputs: Inputs, mask: Mask = ALL_CHANNELS, weights: Weights | None = None
    ) -> Tensor:
        """Returns logits in training mode. `weights`, if given, replace the parameters."""

    def predict(
        self, inputs: Inputs, mask: Mask = ALL_CHANNELS, weights: Weights | None = None
    ) -> Tensor:
        """Returns logits in evaluation mode, without gradients."""

    def draw_mask(self, random: np.random.Generator, both: bool = False) -> Mask: ...

    def get_weights(self) -> Weights: ...

    def compute_gradients(self, loss: Tensor) -> Weights: ...


class Epoch(Protocol):
    """The argument of an epoch callback. It evaluates every training sample, unaugmented."""

    @property
    def number(self) -> int:
        """The number of completed epochs in this phase."""

    def compute_logits(self, network: int = 0) -> Tensor: ...

    def compute_features(self, network: int = 0) -> Tensor: ...


@dataclass
class Step:
    """The argument of a loss: one batch, and the networks to train on it."""

    networks: Sequence[Learner]  # those that the phase trains
    views: Sequence[Inputs]  # `Phase.views` augmentations of the batch
    labels: Tensor
    indices: Tensor  # into the training set
    trusted: np.ndarray  # reviewed samples, which no selection may drop
    epoch: int  # the number of completed epochs in this phase
    random: np.random.Generator  # the same on every rank
    kept: Tensor | float = 1.0  # the selected fraction of the batch, for the metrics

    @property
    def inputs(self) -> Inputs:
        return self.views[0]


@dataclass(frozen=True)
class Phase:
    """A sequence of epochs with one loss, one schedule and one optimiser."""

    name: str  # It seeds the phase, and names its stage-1 file and its metrics.
    schedule: Schedule
    loss: Callable[[Step], Tensor]
    networks: tuple[int, ...] = (0,)
    after_epoch: Callable[[Epoch], None] | None = None
    at_end: Callable[[Epoch], None] | None = None
    fresh: bool = False  # reinitialise the weights first
    keep_best: bool = True  # end on the epoch with the best validation accuracy, not the last
    shareable: bool = False  # stage 1: independent of other phases, and reusable by other runs
    views: int = 1
    # The loss has fixed shapes, uses `step.random` only to draw masks, and never `step.epoch`.
    # Its step can then be captured as a CUDA graph.
    static: bool = False
    rows: np.ndarray | None = None  # the samples that it trains on; by default all


@dataclass(frozen=True)
class Task:
    """The hyperparameters and the per-sample tensors of the training set."""

    plan: Plan
    class_count: int
    labels: Tensor
    trusted: Tensor
    posterior: Tensor | None  # (N, classes): from the audit, if there was one
    sample_weights: Tensor | None = None  # with a mean of 1
    features: Tensor | None = None  # (N, `Method.regressed_width`)


class Method:
    """The base class of training methods. A subclass implements `phases`.

    Args:
        task: The hyperparameters and the training labels.
    """

    network_count: ClassVar[int] = 1
    regulariser: ClassVar[Regulariser] = "none"
    needs_noise_rate: ClassVar[bool] = False
    stage1_targets: ClassVar[Literal["labels", "posterior"]] = "labels"
    searchable: ClassVar[bool] = True  # whether `compare` may tune it on held-out labels
    # In training, a network has this many outputs after its logits, for `Task.features`.
    regressed_width: ClassVar[int] = 0
    # A cheaper method that is trained on a subset, to fit the temperature on the other samples.
    replica: ClassVar["type[Method] | None"] = None

    @classmethod
    def needs_audit(cls, settings: Settings) -> bool:
        return cls.needs_noise_rate and settings.forget_rate is None

    @classmethod
    def needs_holdout(cls, mode: Mode) -> bool:
        """Whether to hold out training labels for validation when there is no val split."""
        return True

    @classmethod
    def get_defaults(
        cls, mode: Mode, sample_count: int, class_count: int
    ) -> DefaultHyperparameters:
        # Each class needs early channels of its own, so K and σ grow with the class count.
        channels = 256 if class_count <= MAX_FEW_CLASSES else 512 if class_count <= 256 else 1024
        if mode == "finetune":
            return DefaultHyperparameters(channels, 32, 5, 50, 0.02, 1e-3, 1e-2)
        return DefaultHyperparameters(channels, min(512, sample_count // 24), 12, 100, 0.1, 2e-3)

    @classmethod
    def get_min_k_star(cls, plan: Plan) -> int:
        return 1

    def __init__(self, task: Task) -> None:
        self.task, self.plan = task, task.plan
        self.state = self.create_state()  # The loop checkpoints this.

    def create_state(self) -> dict[str, Tensor]:
        return {}

    def phases(self) -> list[Phase]:
        """Returns the phases in training order."""
        raise NotImplementedError

    def count_epochs(self, share: float) -> int:
        """Converts `share` of stage 1's epochs to a count of at least one."""
        return max(1, round(share * self.plan.stage1.epochs))

    def get_one_hot_labels(self) -> Tensor:
        return torch.nn.functional.one_hot(self.task.labels, self.task.class_count).float()

    def restore_trusted_labels(self, targets: Tensor) -> Tensor:
        """Returns `targets`, (N, classes), with one-hot labels in the reviewed rows."""
        return torch.where(self.task.trusted[:, None], self.get_one_hot_labels(), targets)
