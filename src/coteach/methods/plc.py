"""Progressive label correction. Zhang, Zheng, Wu, Goswami and Chen, "Learning with
Feature-Dependent Label Noise: A Progressive Approach", ICLR 2021."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.methods.base import Epoch, Method, Phase, Step

WARM_UP_SHARE, HISTORY_SHARE = 8 / 180, 5 / 180
INITIAL_DELTA, DELTA_STEP, MAX_DELTA = 0.3, 0.1, 0.9
CONVERGED_SHARE = 0.001


class Plc(Method):
    def create_state(self) -> dict[str, Tensor]:
        return {
            "labels": self.task.labels.clone(),
            "recent": self.get_one_hot_labels().repeat(self.count_epochs(HISTORY_SHARE), 1, 1),
            "delta": torch.tensor(INITIAL_DELTA, device=self.task.labels.device),
        }

    def phases(self) -> list[Phase]:
        return [Phase("plc", self.plan.stage1, self.compute_loss, after_epoch=self.correct_labels)]

    def compute_loss(self, step: Step) -> Tensor:
        return cross_entropy(step.networks[0](step.inputs), self.state["labels"][step.indices])

    def correct_labels(self, epoch: Epoch) -> None:
        labels, recent, delta = self.state["labels"], self.state["recent"], self.state["delta"]
        recent[epoch.number % len(recent)] = epoch.compute_logits().softmax(1)
        if epoch.number < self.count_epochs(WARM_UP_SHARE):
            return
        probabilities = recent.mean(0)
        top, top_class = probabilities.max(1)
        is_corrected = (
            probabilities.gather(1, labels[:, None])[:, 0] / top < delta
        ) & ~self.task.trusted
        self.state["labels"] = torch.where(is_corrected, top_class, labels)
        if is_corrected.float().mean() < CONVERGED_SHARE:
            self.state["delta"] = (delta + DELTA_STEP).clamp(max=MAX_DELTA)
