"""Co-teaching+. Yu, Han, Yao, Niu, Tsang and Sugiyama, "How does Disagreement Help
Generalization against Label Corruption?", ICML 2019."""

import torch
from torch import Tensor

from coteach.methods.base import Step
from coteach.methods.coteaching import Coteaching
from coteach.methods.losses import compute_masked_mean, sample_losses

WARM_UP = 20 / 200


class CoteachingPlus(Coteaching):
    def compute_loss(self, step: Step) -> Tensor:
        if step.epoch < self.count_epochs(WARM_UP):
            return super().compute_loss(step)
        logits = [network(step.inputs) for network in step.networks]
        first, second = (sample_losses(own, step.labels) for own in logits)
        disagree = logits[0].argmax(1) != logits[1].argmax(1)
        pool = disagree | ~disagree.any()
        keep = ((1 - self.get_forget_rate(step)) * pool.sum()).round().clamp(min=1)

        def select_small_loss(losses: Tensor) -> Tensor:
            ranks = losses.detach().masked_fill(~pool, torch.inf).argsort().argsort()
            return (ranks < keep) | self.task.trusted[step.indices]

        by_first, by_second = select_small_loss(first), select_small_loss(second)
        step.kept = by_first.float().mean()
        return compute_masked_mean(first, by_second) + compute_masked_mean(second, by_first)
