"""Malach and Shalev-Shwartz, "Decoupling 'when to update' from 'how to update'", NeurIPS 2017."""

from torch import Tensor

from coteach.methods.base import Method, Phase, Step
from coteach.methods.losses import compute_masked_mean, sample_losses

WARM_UP_SHARE = 0.2


class Decoupling(Method):
    network_count = 2

    def phases(self) -> list[Phase]:
        return [Phase("decoupling", self.plan.stage1, self.compute_loss, (0, 1))]

    def compute_loss(self, step: Step) -> Tensor:
        first, second = (network(step.inputs) for network in step.networks)
        losses = sample_losses(first, step.labels) + sample_losses(second, step.labels)
        if step.epoch < self.count_epochs(WARM_UP_SHARE):
            return losses.mean()
        is_selected = (first.argmax(1) != second.argmax(1)) | self.task.trusted[step.indices]
        step.kept = is_selected.float().mean()
        return compute_masked_mean(losses, is_selected)
