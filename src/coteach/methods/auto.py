"""The default: the paper's two stages, trained on the audit's posterior.

Stage 1 fits each network to the audit's posterior in place of the given label. In stage 2 each
network selects the small-loss samples for its peer, as in the paper. The rest of the batch is not
discarded: its target is the mean of the ranking network's prediction and the posterior.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from coteach.config.plan import DefaultHyperparameters, Plan
from coteach.config.settings import Mode, Settings
from coteach.methods.base import MAX_FEW_CLASSES, Learner, Step, Task
from coteach.methods.losses import sample_losses, small_loss
from coteach.methods.two_stage import CrossEntropy, NestedCoteaching
from coteach.models.network import Mask

PEER_WEIGHT = 0.5  # of the ranking network's prediction, in the target of a rejected sample
MIN_EFFECTIVE_CLASS_SIZE = 8
TARGET_SAMPLE_COUNT = 600_000  # for a head, over all its epochs
LARGE_BATCH_SIZE = 1536


class Auto(NestedCoteaching):
    stage1_targets = "posterior"
    searchable = False
    label_smoothing: ClassVar[float] = 0.1

    @classmethod
    def needs_audit(cls, settings: Settings) -> bool:
        return True

    @classmethod
    def needs_holdout(cls, mode: Mode) -> bool:
        """Heads on nearly clean targets keep their last epoch, so they train on every sample."""
        return mode != "frozen"

    @classmethod
    def get_defaults(
        cls, mode: Mode, sample_count: int, class_count: int
    ) -> DefaultHyperparameters:
        """Nearly clean targets need fewer, larger steps."""
        defaults = super().get_defaults(mode, sample_count, class_count)
        if mode != "frozen":
            return defaults
        epochs = min(3, math.ceil(TARGET_SAMPLE_COUNT / sample_count))
        defaults = defaults._replace(epochs=epochs, adamw_rate=6e-3)
        if class_count <= MAX_FEW_CLASSES:
            min_steps = 250 + 4 * class_count
            # Where one epoch exceeds `min_steps`, larger batches cost less per sample.
            batch_size = LARGE_BATCH_SIZE if epochs == 1 else defaults.batch_size
            return defaults._replace(batch_size=batch_size, min_steps=min_steps, weight_decay=0.3)
        return defaults._replace(
            channels=1024,
            batch_size=min(1024, sample_count // 19),  # several samples of each class
            min_steps=min(230 + class_count // 2, 600),
            weight_decay=0.7,
        )

    @classmethod
    def get_min_k_star(cls, plan: Plan) -> int:
        """On easy data one channel ties with all of them, but with very small margins."""
        return math.ceil(plan.sigma)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.all_targets = self.smooth_posterior()
        if task.sample_weights is not None:  # Cross-entropy is linear in its target.
            self.all_targets *= task.sample_weights[:, None]

    def smooth_posterior(self) -> Tensor:
        """Returns the smoothed posterior. Very small classes are upweighted."""
        posterior, smoothing = self.task.posterior, self.label_smoothing
        assert posterior is not None
        sizes = posterior.sum(0).clamp(min=1)
        class_weights = (sizes.median().clamp(max=MIN_EFFECTIVE_CLASS_SIZE) / sizes).clamp(min=1)
        return (posterior * (class_weights * (1 - smoothing))).add_(
            smoothing / self.task.class_count
        )

    def compute_targets(self, step: Step) -> Tensor:
        return self.all_targets.index_select(0, step.indices)

    def compute_stage1_loss(self, step: Step) -> Tensor:
        (network,) = step.networks
        logits = network(step.inputs, network.draw_mask(step.random))
        return cross_entropy(logits, self.compute_targets(step))

    def compute_stage2_loss(self, step: Step) -> Tensor:
        mask = step.networks[0].draw_mask(step.random, both=True)
        pairs = zip(step.networks, step.networks[::-1], strict=True)
        return torch.stack([self.compute_peer_loss(step, *pair, mask) for pair in pairs]).sum()

    def compute_peer_loss(self, step: Step, ranker: Learner, peer: Learner, mask: Mask) -> Tensor:
        logits = ranker.predict(step.inputs, Mask(ranker.k_star))
        posterior_targets = self.compute_targets(step)
        losses = sample_losses(logits, step.labels)
        selected = small_loss(losses, self.plan.forget_rate, step.trusted)
        ranker_probabilities, weights = logits.softmax(1), self.task.sample_weights
        if weights is not None:
            ranker_probabilities *= weights.index_select(0, step.indices)[:, None]
        targets = posterior_targets.lerp(ranker_probabilities, PEER_WEIGHT)
        targets.index_copy_(0, selected, posterior_targets.index_select(0, selected))
        step.kept = len(selected) / len(logits)
        return cross_entropy(peer(step.inputs, mask), targets)


class _AutoReplica(Auto):
    network_count, replica = 1, None
    phases = CrossEntropy.phases


Auto.replica = _AutoReplica
