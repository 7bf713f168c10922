"""Song, Kim and Lee, "SELFIE: Refurbishing Unclean Samples for Robust Deep Learning", ICML 2019."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from coteach.methods.base import Epoch, Method, Phase, Step
from coteach.methods.losses import compute_masked_mean, sample_losses, small_loss

WARM_UP_SHARE, HISTORY_SHARE = 25 / 100, 15 / 100
MAX_ENTROPY = 0.05
RESTART_COUNT = 2


class Selfie(Method):
    needs_noise_rate = True

    def create_state(self) -> dict[str, Tensor]:
        labels = self.task.labels
        return {
            "refurbished": torch.full_like(labels, -1),
            "recent": labels.repeat(max(2, self.count_epochs(HISTORY_SHARE)), 1),
        }

    def phases(self) -> list[Phase]:
        return [
            Phase(
                f"run{n + 1}",
                self.plan.stage1,
                self.compute_loss,
                (0,),
                self.refurbish_labels,
                fresh=n > 0,
            )
            for n in range(1 + RESTART_COUNT)
        ]

    def compute_loss(self, step: Step) -> Tensor:
        logits = step.networks[0](step.inputs)
        given = sample_losses(logits, step.labels)
        if step.epoch < self.count_epochs(WARM_UP_SHARE):
            return given.mean()
        new_labels = self.state["refurbished"][step.indices]
        refurbished = new_labels >= 0
        is_selected = refurbished.index_fill(
            0, small_loss(given, self.plan.forget_rate, step.trusted), True
        )
        step.kept = is_selected.float().mean()
        return compute_masked_mean(
            sample_losses(logits, torch.where(refurbished, new_labels, step.labels)), is_selected
        )

    def refurbish_labels(self, epoch: Epoch) -> None:
        """Samples whose recent predictions agree take the most frequent as their label."""
        recent = self.state["recent"]
        recent[epoch.number % len(recent)] = epoch.compute_logits().argmax(1)
        if epoch.number < max(self.count_epochs(WARM_UP_SHARE), len(recent)):
            return
        shares = sum(one_hot(classes, self.task.class_count) / len(recent) for classes in recent)
        assert isinstance(shares, Tensor)
        uncertainty = torch.special.entr(shares).sum(1) / math.log(self.task.class_count)
        is_consistent = (uncertainty <= MAX_ENTROPY) & ~self.task.trusted
        self.state["refurbished"] = torch.where(
            is_consistent, shares.argmax(1), self.state["refurbished"]
        )
