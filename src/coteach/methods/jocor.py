"""JoCoR. Wei, Feng, Chen and An, "Combating Noisy Labels by Agreement: A Joint Training Method
with Co-Regularization", CVPR 2020."""

from torch import Tensor

from coteach.methods.base import Step
from coteach.methods.coteaching import Coteaching
from coteach.methods.losses import compute_kl, sample_losses, small_loss

AGREEMENT_WEIGHT = 0.85


class JoCoR(Coteaching):
    def compute_loss(self, step: Step) -> Tensor:
        first, second = (network(step.inputs).log_softmax(1) for network in step.networks)
        supervised = sample_losses(first, step.labels) + sample_losses(second, step.labels)
        joint = (1 - AGREEMENT_WEIGHT) * supervised + AGREEMENT_WEIGHT * (
            compute_kl(first, second) + compute_kl(second, first)
        )
        selected = small_loss(joint, self.get_forget_rate(step), step.trusted)
        step.kept = len(selected) / len(joint)
        return joint[selected].mean()
