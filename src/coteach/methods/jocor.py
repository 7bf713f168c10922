"""JoCoR. Wei, Feng, Chen and An, "Combating Noisy Labels by Agreement: A Joint Training Method
with Co-Regularization", CVPR 2020."""

from torch import Tensor

from coteach.methods.base import Step
from coteach.methods.coteaching import Coteaching
from coteach.methods.losses import compute_kl, sample_losses, small_loss

AGREEMENT = 0.85


class JoCoR(Coteaching):
    def compute_loss(self, step: Step) -> Tensor:
        first, second = (network(step.inputs).log_softmax(1) for network in step.networks)
        fit = sample_losses(first, step.labels) + sample_losses(second, step.labels)
        joint = (1 - AGREEMENT) * fit + AGREEMENT * (
            compute_kl(first, second) + compute_kl(second, first)
        )
        chosen = small_loss(joint, self.get_forget_rate(step), step.trusted)
        step.kept = len(chosen) / len(joint)
        return joint[chosen].mean()
