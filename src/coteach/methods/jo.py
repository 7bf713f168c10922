"""Tanaka, Ikami, Yamasaki and Aizawa, "Joint Optimization Framework for Learning with Noisy
Labels", CVPR 2018."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.methods.base import Epoch, Method, Phase, Step
from coteach.methods.losses import compute_entropy, compute_prior_penalty

# (α, β): the weights of the class prior term and of the entropy
SYMMETRIC_WEIGHTS, ASYMMETRIC_WEIGHTS = (1.2, 0.8), (0.8, 0.4)
RELABEL_START_SHARE, HISTORY_SHARE = 70 / 200, 10 / 200


class JointOptimization(Method):
    def create_state(self) -> dict[str, Tensor]:
        given = self.get_one_hot_labels()
        self.prior = given.mean(0)
        return {"targets": given, "recent": given.repeat(self.count_epochs(HISTORY_SHARE), 1, 1)}

    def phases(self) -> list[Phase]:
        constant = replace(self.plan.stage1, milestones=())
        return [
            Phase(
                "joint",
                constant,
                self.compute_joint_loss,
                after_epoch=self.update_targets,
                keep_best=False,
            ),
            Phase("final", self.plan.stage1, self.compute_final_loss, fresh=True),
        ]

    def compute_joint_loss(self, step: Step) -> Tensor:
        logits = step.networks[0](step.inputs)
        alpha, beta = ASYMMETRIC_WEIGHTS if self.plan.asymmetric_noise else SYMMETRIC_WEIGHTS
        return (
            cross_entropy(logits, self.state["targets"][step.indices])
            + alpha * compute_prior_penalty(logits, self.prior)
            + beta * compute_entropy(logits.log_softmax(1)).mean()
        )

    def update_targets(self, epoch: Epoch) -> None:
        recent = self.state["recent"]
        recent[epoch.number % len(recent)] = epoch.compute_logits().softmax(1)
        if epoch.number >= self.count_epochs(RELABEL_START_SHARE):
            self.state["targets"] = self.restore_trusted_labels(recent.mean(0))

    def compute_final_loss(self, step: Step) -> Tensor:
        return cross_entropy(step.networks[0](step.inputs), self.state["targets"][step.indices])
