"""MLNT. Li, Wong, Zhao and Kankanhalli, "Learning to Learn from Noisy Labeled Data", CVPR 2019,
with its first-order approximation of the meta-gradient."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.methods.base import Epoch, Learner, Method, Phase, Step, Weights
from coteach.methods.losses import compute_kl, compute_plain_loss, copy_to_device

LABEL_SET_COUNT, NEIGHBOUR_COUNT, META_LEARNING_RATE = 10, 10, 0.02
RAMP_SHARE = 20 / 120
DECAY_DURING_RAMP, DECAY = 0.99, 0.999
REFERENCE_STEP_COUNT = 120 * 391  # the authors' step count, which those decays assume


class Mlnt(Method):
    def phases(self) -> list[Phase]:
        return [
            Phase("plain", self.plan.stage1, compute_plain_loss, at_end=self.store_features),
            Phase("meta", self.plan.stage1, self.compute_meta_loss, fresh=True),
        ]

    def store_features(self, epoch: Epoch) -> None:
        self.state["features"] = epoch.compute_features().half()

    def compute_meta_loss(self, step: Step) -> Tensor:
        (student,) = step.networks
        ramp = min(1, step.epoch / self.count_epochs(RAMP_SHARE))
        teacher = self.update_teacher(
            student, self.scale_decay(DECAY if ramp == 1 else DECAY_DURING_RAMP)
        )
        logits = student(step.inputs)
        loss = cross_entropy(logits, step.labels)
        if ramp == 0 or len(step.labels) < 2:
            return loss
        teacher_log_p = student.predict(step.inputs, weights=teacher).log_softmax(1)
        for labels in self.draw_synthetic_labels(step):
            gradient = student.compute_gradients(cross_entropy(logits, labels))
            virtual_weights = {
                name: w - META_LEARNING_RATE * gradient[name]
                for name, w in student.get_weights().items()
            }
            student_log_p = student(step.inputs, weights=virtual_weights).log_softmax(1)
            loss = loss + ramp * compute_kl(teacher_log_p, student_log_p).mean() / LABEL_SET_COUNT
        return loss

    def scale_decay(self, decay: float) -> float:
        """A shorter run averages over the same share of its steps."""
        step_count = self.plan.stage1.epochs * self.plan.steps_per_epoch
        return float(decay ** max(1, REFERENCE_STEP_COUNT / step_count))

    def update_teacher(self, student: Learner, decay: float) -> Weights:
        """Updates and returns the exponential moving average of the student's weights."""
        teacher = {}
        for name, weight in student.get_weights().items():
            if (key := f"teacher.{name}") not in self.state:
                # As a checkpoint restores it: the memory format selects the convolution's kernel.
                self.state[key] = weight.detach().clone(memory_format=torch.contiguous_format)
            teacher[name] = self.state[key].lerp_(weight.detach(), 1 - decay)
        return teacher

    def draw_synthetic_labels(self, step: Step) -> Tensor:
        """Returns (sets, B) labels. In each set, half the batch takes a neighbour's label."""
        size = len(step.labels)
        features = self.state["features"][step.indices].float()
        distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
        neighbours = distances.topk(min(NEIGHBOUR_COUNT, size - 1), largest=False).indices
        choices = step.random.integers(neighbours.shape[1], size=(size, LABEL_SET_COUNT))
        neighbour_labels = step.labels[neighbours.gather(1, copy_to_device(choices, neighbours))].T
        swapped = step.random.random((LABEL_SET_COUNT, size)).argsort(1) < size // 2
        return torch.where(copy_to_device(swapped, neighbour_labels), neighbour_labels, step.labels)
