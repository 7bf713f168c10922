"""A student: one network learns the audit's posterior, and regresses the audit's features."""

import math
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from coteach.config.plan import DefaultHyperparameters
from coteach.config.settings import Mode
from coteach.config.spec import Regulariser
from coteach.methods.auto import TARGET_SAMPLE_COUNT, Auto
from coteach.methods.base import Phase, Step

DEFAULT_EPOCHS = 12


class Distillation(Auto):
    network_count, replica = 1, None
    regulariser: ClassVar[Regulariser] = "none"
    regressed_width = 192
    feature_weight: ClassVar[float] = 5  # of the mean squared error, beside the cross-entropy

    @classmethod
    def get_defaults(
        cls, mode: Mode, sample_count: int, class_count: int
    ) -> DefaultHyperparameters:
        epochs = min(DEFAULT_EPOCHS, math.ceil(TARGET_SAMPLE_COUNT / sample_count))
        return DefaultHyperparameters(0, 32, epochs, 400, 0.05, 1.5e-3, backbone_rate=1)

    def phases(self) -> list[Phase]:
        """The last epoch is kept, so the held-out images select nothing."""
        return [Phase("distill", self.plan.stage1, self.compute_loss, keep_best=False, static=True)]

    def compute_loss(self, step: Step) -> Tensor:
        (network,), class_count = step.networks, self.task.class_count
        outputs = network(step.inputs, network.draw_mask(step.random))
        assert self.task.features is not None
        features = self.task.features.index_select(0, step.indices)
        loss = self.compute_label_loss(outputs[:, :class_count], step)
        return loss + self.feature_weight * mse_loss(outputs[:, class_count:], features)

    def compute_label_loss(self, logits: Tensor, step: Step) -> Tensor:
        return cross_entropy(logits, self.compute_targets(step))
