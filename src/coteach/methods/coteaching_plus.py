"""Co-teaching+. Yu, Han, Yao, Niu, Tsang and Sugiyama, "How does Disagreement Help
Generalization against Label Corruption?", ICML 2019."""

import torch
from torch import Tensor

from coteach.methods.base import Step
from coteach.methods.coteaching import Coteaching
from coteach.methods.losses import compute_masked_mean, sample_losses

WARM_UP_SHARE = 20 / 200


class CoteachingPlus(Coteaching):
    def compute_loss(self, step: Step) -> Tensor:
        if step.epoch < self.count_epochs(WARM_UP_SHARE):
            return super().compute_loss(step)
        logits = [network(step.inputs) for network in step.networks]
        first, second = (sample_losses(values, step.labels) for values in logits)
        is_disagreement = logits[0].argmax(1) != logits[1].argmax(1)
        is_candidate = is_disagreement | ~is_disagreement.any()
        keep_count = ((1 - self.get_forget_rate(step)) * is_candidate.sum()).round().clamp(min=1)

        def select_small_loss(losses: Tensor) -> Tensor:
            ranks = losses.detach().masked_fill(~is_candidate, torch.inf).argsort().argsort()
            return (ranks < keep_count) | self.task.trusted[step.indices]

        first_mask, second_mask = select_small_loss(first), select_small_loss(second)
        step.kept = first_mask.float().mean()
        return compute_masked_mean(first, second_mask) + compute_masked_mean(second, first_mask)
