"""Han et al., "Co-teaching: Robust Training of Deep Neural Networks with Extremely Noisy
Labels", NeurIPS 2018."""

from torch import Tensor

from coteach.methods.base import Method, Phase, Step
from coteach.methods.losses import sample_losses, small_loss

RAMP_SHARE = 10 / 200


class Coteaching(Method):
    network_count = 2
    needs_noise_rate = True

    def phases(self) -> list[Phase]:
        return [Phase("coteaching", self.plan.stage1, self.compute_loss, (0, 1))]

    def get_forget_rate(self, step: Step) -> float:
        return self.plan.forget_rate * min(1, step.epoch / self.count_epochs(RAMP_SHARE))

    def compute_loss(self, step: Step) -> Tensor:
        first, second = (sample_losses(net(step.inputs), step.labels) for net in step.networks)
        first_selection = small_loss(first, self.get_forget_rate(step), step.trusted)
        second_selection = small_loss(second, self.get_forget_rate(step), step.trusted)
        step.kept = len(first_selection) / len(first)
        return first[second_selection].mean() + second[first_selection].mean()
