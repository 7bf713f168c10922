"""Nested Dropout + Co-teaching (Chen, Shen, Hu and Suykens, 2021), and its controls.

Stage 1 trains each network on its own. In stage 2 each ranks the batch by its own loss, and its
peer updates on the share 1 − λ with the smallest.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.config.spec import Regulariser
from coteach.methods.base import Method, Phase, Step
from coteach.methods.losses import compute_plain_loss, sample_losses, small_loss
from coteach.models.network import ALL_CHANNELS, Mask


class CrossEntropy(Method):
    """Plain training."""

    def phases(self) -> list[Phase]:
        return [
            Phase(
                f"stage1-{n + 1}",
                self.plan.stage1,
                self.compute_stage1_loss,
                (n,),
                shareable=True,
                static=True,
            )
            for n in range(self.network_count)
        ]

    def compute_stage1_loss(self, step: Step) -> Tensor:
        return compute_plain_loss(step)


class Dropout(CrossEntropy):
    """Ordinary dropout (Srivastava et al., 2014) in place of Nested Dropout."""

    regulariser = "dropout"


class Nested(CrossEntropy):
    """Stage 1 alone, for one network."""

    regulariser: ClassVar[Regulariser] = "nested"


class PlainEnsemble(CrossEntropy):
    """The control for having two networks."""

    network_count = 2


class CeCoteaching(PlainEnsemble):
    """Both stages, with no regulariser."""

    needs_noise_rate = True

    def phases(self) -> list[Phase]:
        return [
            *super().phases(),
            Phase("stage2", self.plan.stage2, self.compute_stage2_loss, (0, 1), static=True),
        ]

    def compute_stage2_loss(self, step: Step) -> Tensor:
        size = len(step.labels)
        parts = [slice(None)] * 2
        if self.plan.split_batch and size > 1:
            parts = [slice(size // 2), slice(size // 2, size)]
        mask = step.networks[0].draw_mask(step.random, both=True)  # one k for both
        losses, kept = [], []
        for ranker, peer, part in zip(step.networks, step.networks[::-1], parts, strict=True):
            inputs, labels = step.inputs[part], step.labels[part]
            channels = Mask(ranker.k_star) if self.plan.rank_channels == "k-star" else ALL_CHANNELS
            ranking = sample_losses(ranker.predict(inputs, channels), labels)
            selected = small_loss(ranking, self.plan.forget_rate, step.trusted[part])
            losses.append(cross_entropy(peer(inputs[selected], mask), labels[selected]))
            kept.append(len(selected) / len(labels))
        step.kept = sum(kept) / 2
        return torch.stack(losses).sum()


class DropoutCoteaching(CeCoteaching):
    """Both stages, with ordinary dropout."""

    regulariser = "dropout"


class NestedCoteaching(CeCoteaching):
    """The paper's method."""

    regulariser: ClassVar[Regulariser] = "nested"
