"""The methods for several tags: a sigmoid loss, and small-loss selection over pairs.

`Task.labels` is (N, tags), with −1 where a tag is unknown, and `Task.posterior` has the audit's
probability of each tag.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from coteach.config.settings import DISTILL
from coteach.errors import CoteachError
from coteach.methods.auto import PEER_WEIGHT, Auto
from coteach.methods.base import Method, Phase, Step, Task
from coteach.methods.distillation import Distillation
from coteach.methods.two_stage import NestedCoteaching, PlainEnsemble
from coteach.models.network import Mask


class TagCoteaching(NestedCoteaching):
    """The paper's two stages on the given tags. A given tag has a larger loss than an absent one,
    so each kind is selected apart, at the audit's rate of wrong pairs in it."""

    def __init__(self, task: Task) -> None:
        Method.__init__(self, task)
        assert task.posterior is not None
        p_wrong = (task.labels - task.posterior).abs()
        self.forget_rates = [
            float(p_wrong[task.labels == kind].mean().nan_to_num()) for kind in (0, 1)
        ]

    @classmethod
    def needs_audit(cls, _: object) -> bool:
        return True

    def phases(self) -> list[Phase]:
        stage2 = Phase("stage2", self.plan.stage2, self.compute_stage2_loss, (0, 1))
        return [*PlainEnsemble.phases(self), stage2]

    def compute_targets(self, step: Step) -> Tensor:
        """Returns the target of each pair; a negative one is left out of the loss."""
        return step.labels.float()

    def compute_rejected_targets(self, step: Step, ranker_logits: Tensor) -> Tensor:
        return torch.full_like(ranker_logits, -1)

    def compute_tag_loss(self, logits: Tensor, targets: Tensor, step: Step) -> Tensor:
        losses = binary_cross_entropy_with_logits(logits, targets.clamp(min=0), reduction="none")
        losses, weights = (losses * (targets >= 0)).sum(1), self.task.sample_weights
        return (
            losses if weights is None else losses * weights.index_select(0, step.indices)
        ).mean()

    def compute_stage1_loss(self, step: Step) -> Tensor:
        (network,) = step.networks
        logits = network(step.inputs, network.draw_mask(step.random))
        return self.compute_tag_loss(logits, self.compute_targets(step), step)

    def compute_stage2_loss(self, step: Step) -> Tensor:
        mask, losses = step.networks[0].draw_mask(step.random, both=True), []
        for ranker, peer in zip(step.networks, step.networks[::-1], strict=True):
            logits = ranker.predict(step.inputs, Mask(ranker.k_star))
            is_rejected = self._reject_pairs(logits, step)
            rejected = self.compute_rejected_targets(step, logits)
            targets = torch.where(is_rejected, rejected, self.compute_targets(step))
            losses.append(self.compute_tag_loss(peer(step.inputs, mask), targets, step))
        step.kept = 1 - is_rejected.float().mean()
        return torch.stack(losses).sum()

    def _reject_pairs(self, logits: Tensor, step: Step) -> Tensor:
        is_open = ~self.task.trusted.index_select(0, step.indices)
        is_rejected = torch.zeros_like(is_open)
        for kind, rate in enumerate(self.forget_rates):
            is_kind = (step.labels == kind) & is_open
            # The loss rises with this.
            margins = (logits * (1 - 2 * kind)).masked_fill(~is_kind, -torch.inf).flatten()
            is_rejected.view(-1)[margins.topk(round(rate * int(is_kind.sum()))).indices] = True
        return is_rejected


class TagAuto(TagCoteaching):
    stage1_targets = "posterior"
    get_defaults, get_min_k_star = Auto.get_defaults, Auto.get_min_k_star

    def compute_targets(self, step: Step) -> Tensor:
        assert self.task.posterior is not None
        return self.task.posterior.index_select(0, step.indices)

    def compute_rejected_targets(self, step: Step, ranker_logits: Tensor) -> Tensor:
        return self.compute_targets(step).lerp(ranker_logits.sigmoid(), PEER_WEIGHT)


class TagDistillation(Distillation):
    def __init__(self, task: Task) -> None:
        self._teacher = TagAuto(task)
        Method.__init__(self, task)

    def compute_label_loss(self, logits: Tensor, step: Step) -> Tensor:
        return self._teacher.compute_tag_loss(logits, self._teacher.compute_targets(step), step)


def get_tag_method(name: str) -> type[Method]:
    methods: dict[str, type[Method]] = {
        "auto": TagAuto,
        "nested-coteaching": TagCoteaching,
        DISTILL: TagDistillation,
    }
    if name not in methods:
        raise CoteachError(
            f"the method {name} needs one class for each image; for tags use auto or "
            "nested-coteaching"
        )
    return methods[name]
