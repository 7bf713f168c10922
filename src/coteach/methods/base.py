"""What a method is: phases, each with a loss for a step and perhaps a pass after an epoch.

A method sees the whole batch. It passes inputs to a network, or indexes them to get a tensor.
 The loop deals with devices, ranks and files.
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
        """Logits in training mode, with `weights` in place of the network's own if given."""

    def predict(
        self, inputs: Inputs, mask: Mask = ALL_CHANNELS, weights: Weights | None = None
    ) -> Tensor:
        """Logits in evaluation mode, with no gradient."""

    def draw_mask(self, random: np.random.Generator, both: bool = False) -> Mask: ...

    def get_weights(self) -> Weights: ...

    def compute_gradients(self, loss: Tensor) -> Weights: ...


class Epoch(Protocol):
    """The run between two epochs. Passes are over every training sample, unaugmented."""

    @property
    def number(self) -> int:
        """How many of the phase's epochs are done."""

    def compute_logits(self, network: int = 0) -> Tensor: ...

    def compute_features(self, network: int = 0) -> Tensor: ...


@dataclass
class Step:
    networks: Sequence[Learner]  # those that the phase trains
    views: Sequence[Inputs]  # the batch, under as many augmentations as the phase asked for
    labels: Tensor
    indices: Tensor  # positions in the training set
    trusted: np.ndarray  # reviewed samples, which no selection may drop
    epoch: int  # how many of the phase's epochs are done
    random: np.random.Generator  # the same on every rank
    kept: Tensor | float = 1.0  # the share that the loss trained on, for the log

    @property
    def inputs(self) -> Inputs:
        return self.views[0]


@dataclass(frozen=True)
class Phase:
    name: str  # It seeds the phase, and names its stage-1 file and its metrics.
    schedule: Schedule
    loss: Callable[[Step], Tensor]
    networks: tuple[int, ...] = (0,)
    after_epoch: Callable[[Epoch], None] | None = None
    at_end: Callable[[Epoch], None] | None = None
    fresh: bool = False  # start from new weights
    keep_best: bool = True  # end on the epoch with the best validation accuracy, not the last
    shareable: bool = False  # stage 1: independent of other phases, and reusable by other runs
    views: int = 1
    # The loss has fixed shapes, and uses neither `step.epoch` nor `step.random` but to draw masks.
    # Its step can then be a CUDA graph.
    static: bool = False
    rows: np.ndarray | None = None  # the samples that it trains on; by default all


@dataclass(frozen=True)
class Task:
    plan: Plan
    class_count: int
    labels: Tensor
    trusted: Tensor
    posterior: Tensor | None  # (N, classes): from the audit, if there was one
    sample_weights: Tensor | None = None  # with a mean of 1


class Method:
    network_count: ClassVar[int] = 1
    regulariser: ClassVar[Regulariser] = "none"
    needs_noise_rate: ClassVar[bool] = False
    stage1_targets: ClassVar[Literal["labels", "posterior"]] = "labels"
    searchable: ClassVar[bool] = True  # whether `compare` may tune it on held-out labels
    # A cheap stand-in, trained on part of the data, on which the confidence is calibrated.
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
        raise NotImplementedError

    def count_epochs(self, share: float) -> int:
        """A share of the run, as a count of at least one."""
        return max(1, round(share * self.plan.stage1.epochs))

    def get_one_hot_labels(self) -> Tensor:
        """The given labels, one-hot."""
        return torch.nn.functional.one_hot(self.task.labels, self.task.class_count).float()

    def restore_trusted_labels(self, targets: Tensor) -> Tensor:
        """Soft `targets` for every sample, with the reviewed labels put back."""
        return torch.where(self.task.trusted[:, None], self.get_one_hot_labels(), targets)
