"""The epochs of one phase."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from coteach import distributed
from coteach.config.settings import Settings
from coteach.errors import CoteachError
from coteach.loaders.feeds import Feed
from coteach.methods.base import Phase, Task
from coteach.training.learner import NetworkLearner
from coteach.training.optimizers import Optimizer
from coteach.training.sampling import derive_seed, sample_balanced_subset, shuffle_into_batches
from coteach.training.steps import StepRunner

STEPS_BETWEEN_CHECKS = 200  # Reading the loss forces a host-device synchronisation.
SUBSET_SEED = "subset"  # Changing it changes seeded results.


class DivergenceError(CoteachError):
    """The loss or a weight is no longer finite."""


class PhaseTrainer:
    """Epochs are indexed from the start of the warm-up. On CUDA a phase has a stream of its own,
    so that the steps of independent phases overlap."""

    def __init__(
        self,
        phase: Phase,
        task: Task,
        learners: Sequence[NetworkLearner],
        feed: Feed,
        settings: Settings,
    ) -> None:
        self.phase, self.learners, self.feed, self.seed = phase, learners, feed, settings.seed
        self.batch_size, schedule = task.plan.batch_size, phase.schedule
        for learner in learners:
            learner.start_phase(schedule.freeze_batch_norm)
        self.optimizer = Optimizer(learners, settings.optimizer, task.plan)
        self.rows = np.arange(len(task.labels)) if phase.rows is None else phase.rows
        if size := settings.balanced_subset:
            seed = derive_seed(settings.seed, SUBSET_SEED, phase.name)
            labels, trusted = task.labels.cpu().numpy(), task.trusted.cpu().numpy()
            self.rows = sample_balanced_subset(labels, trusted, size, seed)
        self.steps_per_epoch = len(shuffle_into_batches(self.rows, self.batch_size, 0))
        self.warmup_epochs = math.ceil(schedule.warmup_steps / self.steps_per_epoch)
        self.epoch_count = self.warmup_epochs + schedule.epochs
        self.runner = StepRunner(
            phase, task, learners, self.optimizer, self.steps_per_epoch, settings.compile
        )
        device = learners[0].device
        # DistributedDataParallel must run on the stream on which it was built.
        has_stream = device.type == "cuda" and not learners[0].is_sharded
        self._stream = torch.cuda.Stream(device) if has_stream else None

    def count_steps_before(self, epoch: int) -> int:
        """The first warm-up epoch is shortened, so that the warm-up has its exact length."""
        steps = (epoch - self.warmup_epochs) * self.steps_per_epoch
        return max(0, steps + self.phase.schedule.warmup_steps)

    def iterate_steps(self, epoch: int) -> Iterator[None]:
        """Train for one epoch, yielding after each step. Then `metrics` describes the epoch."""
        seed = derive_seed(self.seed, self.phase.name, epoch)
        steps = range(self.count_steps_before(epoch), self.count_steps_before(epoch + 1))
        batch_indices = shuffle_into_batches(self.rows, self.batch_size, seed)[-len(steps) :]
        completed = max(epoch - self.warmup_epochs, 0)
        torch.manual_seed(seed + (distributed.get_rank() if self.learners[0].is_sharded else 0))
        self.runner.start_epoch(completed, np.random.default_rng([seed, 1]))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        batches = self.feed.iterate_batches(batch_indices, self.phase.views, seed)
        for count, step in enumerate(steps, 1):
            rate = self.phase.schedule.get_learning_rate(step, self.steps_per_epoch)
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self.runner.run_step(next(batches), rate)
                if count % STEPS_BETWEEN_CHECKS == 0:
                    self._check_finite([self.runner.totals], completed)
            yield
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._check_finite([self.runner.totals, *self.optimizer.parameters], completed)
        loss, kept = self.runner.totals.tolist()
        self.metrics: dict[str, Any] = {
            "phase": self.phase.name,
            "epoch": epoch - self.warmup_epochs + 1,
            "learning_rate": rate,
            "loss": loss / len(steps) / len(self.learners),
            "kept": kept / len(steps),
        }

    def _check_finite(self, tensors: Sequence[torch.Tensor], completed_epochs: int) -> None:
        if not torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all():
            raise DivergenceError(
                f"the loss became NaN or infinite in epoch {completed_epochs + 1} of "
                f"{self.phase.name}; try a lower learning rate"
            )
