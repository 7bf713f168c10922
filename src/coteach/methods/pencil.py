"""PENCIL. Yi and Wu, "Probabilistic End-to-end Noise Correction for Learning with Noisy Labels",
CVPR 2019."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from coteach.methods.base import Method, Phase, Step
from coteach.methods.losses import compute_entropy, compute_kl, compute_plain_loss

ALPHA, BETA = 0.4, 0.1
# The authors' rate is for a mean over 128 samples and 10 classes.
LABEL_LEARNING_RATE = 600 / 128 / 10
LABEL_EPOCHS = 130
PHASE_SHARES = 70 / 320, LABEL_EPOCHS / 320, 120 / 320


class Pencil(Method):
    def create_state(self) -> dict[str, Tensor]:
        return {"label_logits": 10 * self.get_one_hot_labels()}

    def phases(self) -> list[Phase]:
        first, second, third = map(self.count_epochs, PHASE_SHARES)
        constant = replace(self.plan.stage1, milestones=())
        return [
            Phase("plain", replace(constant, epochs=first), compute_plain_loss, keep_best=False),
            Phase(
                "labels",
                replace(constant, epochs=second, warmup_steps=0),
                self.compute_label_learning_loss,
                keep_best=False,
            ),
            Phase(
                "final",
                replace(self.plan.stage1.resize(third), warmup_steps=0),
                self.compute_fixed_label_loss,
            ),
        ]

    def compute_label_learning_loss(self, step: Step) -> Tensor:
        predicted = step.networks[0](step.inputs).log_softmax(1)
        learned = self.update_labels(step, predicted.detach().exp())
        divergence = compute_kl(predicted, learned.log_softmax(1)) + BETA * compute_entropy(
            predicted
        )
        return divergence.mean() / self.task.class_count

    def update_labels(self, step: Step, predicted: Tensor) -> Tensor:
        """Gradient descent on KL(prediction ‖ label) + α · cross-entropy(label, given label).

        Both terms are per sample. Were the first a mean over classes, the given label would keep
        the largest share of the optimum whatever the prediction, and no label could change.
        """
        initial = logits = self.state["label_logits"][step.indices]
        attractor = predicted + ALPHA * one_hot(step.labels, self.task.class_count)
        # A shorter run takes the same total number of steps. One larger step would diverge.
        for _ in range(max(1, round(LABEL_EPOCHS / self.count_epochs(PHASE_SHARES[1])))):
            logits = logits - LABEL_LEARNING_RATE * ((1 + ALPHA) * logits.softmax(1) - attractor)
        logits = torch.where(self.task.trusted[step.indices, None], initial, logits)
        self.state["label_logits"][step.indices] = logits
        return logits

    def compute_fixed_label_loss(self, step: Step) -> Tensor:
        predicted = step.networks[0](step.inputs).log_softmax(1)
        learned = self.state["label_logits"][step.indices].log_softmax(1)
        return compute_kl(predicted, learned).mean() / self.task.class_count
