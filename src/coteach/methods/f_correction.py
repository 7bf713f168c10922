"""Forward loss correction. Patrini, Rozza, Menon, Nock and Qu, "Making Deep Neural Networks
Robust to Label Noise: A Loss Correction Approach", CVPR 2017."""

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from coteach.methods.base import Epoch, Method, Phase, Step
from coteach.methods.losses import compute_plain_loss

ANCHOR_QUANTILE = 0.97


class FCorrection(Method):
    def create_state(self) -> dict[str, Tensor]:
        return {"transition": torch.eye(self.task.class_count, device=self.task.labels.device)}

    def phases(self) -> list[Phase]:
        return [
            Phase("plain", self.plan.stage1, compute_plain_loss, at_end=self.estimate_transition),
            Phase("corrected", self.plan.stage1, self.compute_corrected_loss, fresh=True),
        ]

    def estimate_transition(self, epoch: Epoch) -> None:
        """Row i is the prediction for the sample at a high quantile of p(i|x)."""
        probabilities = epoch.compute_logits().softmax(1)
        # A class under about a twentieth of the data has few or no members above the 97th
        # percentile, so it takes the maximum, as the authors do on CIFAR-100.
        shares = self.get_one_hot_labels().mean(0)
        quantiles = torch.where(shares >= 0.05, ANCHOR_QUANTILE, 1.0)
        indices = (quantiles * (len(probabilities) - 1)).round().long()
        anchors = probabilities.argsort(0).gather(0, indices[None])[0]
        self.state["transition"] = probabilities[anchors]

    def compute_corrected_loss(self, step: Step) -> Tensor:
        clean = step.networks[0](step.inputs).softmax(1)
        trusted = self.task.trusted[step.indices, None]
        noisy = torch.where(trusted, clean, clean @ self.state["transition"])
        return nll_loss(noisy.clamp(min=1e-12).log(), step.labels)
