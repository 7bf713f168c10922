"""One optimisation step, run eagerly or replayed as a CUDA graph.

In a static step every shape is fixed and every changing value is a device tensor: the batch, k, k*
and the learning rate. It runs the same way on a CPU, where there is no graph to capture.
"""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coteach.distributed.ranks import Inputs
from coteach.loaders.feeds import Batch
from coteach.methods.base import Phase, Step, Task
from coteach.training.learner import NetworkLearner
from coteach.training.optimizers import Optimizer

MAX_DRAWS_PER_STEP = 3  # VGG: two values of k, and which to use
CAPTURED_STEP = 3  # Earlier steps create the optimiser's state and select kernels.
MAX_CAPTURED_MEMORY_SHARE = 0.25  # Two graphs each keep their activations, beside an eager step's.


class DeviceRandom:
    """A NumPy generator's uniform numbers, read in order on the device."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._values = torch.empty(capacity, device=device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)

    def refill(self, generator: np.random.Generator) -> None:
        self._values.copy_(torch.from_numpy(generator.random(len(self._values))))
        self._cursor.zero_()

    def random(self) -> Tensor:
        value = self._values.index_select(0, self._cursor)
        self._cursor += 1
        return value


class StepRunner:
    def __init__(
        self,
        phase: Phase,
        task: Task,
        learners: Sequence[NetworkLearner],
        optimizer: Optimizer,
        steps_per_epoch: int,
        is_compiled: bool,
    ) -> None:
        self.phase, self.task, self.learners, self.optimizer = phase, task, learners, optimizer
        self.device, self.is_compiled = learners[0].device, is_compiled
        self.totals = torch.zeros(2, device=self.device)  # this epoch's loss, and share kept
        self._is_static = phase.static and learners[0].is_static
        self._trusted = task.trusted.view(len(task.trusted), -1).any(1).cpu().numpy()
        self._device_random = DeviceRandom(MAX_DRAWS_PER_STEP * steps_per_epoch, self.device)
        self._buffers: list[Tensor] = []  # the indices, then the views
        self._static_step_count = 0
        self._may_capture = self.device.type == "cuda"
        self.graph: torch.cuda.CUDAGraph | None = None

    def start_epoch(self, epoch: int, generator: np.random.Generator) -> None:
        self.totals.zero_()
        for learner in self.learners:
            learner.refresh_k_star()
        self._epoch: Any = epoch
        self._random: Any = generator
        if self._is_static:
            self._device_random.refill(generator)
            self._epoch, self._random = None, self._device_random

    def run_step(self, batch: Batch, learning_rate: float) -> None:
        self.optimizer.set_learning_rate(learning_rate)
        is_cuda, trusted = self.device.type == "cuda", self._trusted[batch.rows]
        indices = torch.from_numpy(batch.rows).to(self.device, non_blocking=is_cuda)
        is_full = len(indices) == self.task.plan.batch_size
        # The loop disables compiled code elsewhere, since each new shape would be compiled.
        use_compiled = self.is_compiled and is_full
        with torch.compiler.set_stance("default") if use_compiled else contextlib.nullcontext():
            # Reviewed samples can change the size of a selection, which stage 1 does not make.
            has_fixed_shapes = is_full and (self.phase.shareable or not trusted.any())
            if self._is_static and has_fixed_shapes and not self.learners[0].is_sharded:
                self._run_static_step([indices, *(view[:] for view in batch.views)], trusted)
            else:
                self.compute_step(indices, batch.views, trusted)

    def _run_static_step(self, tensors: list[Tensor], trusted: np.ndarray) -> None:
        self._buffers = self._buffers or [torch.empty_like(tensor) for tensor in tensors]
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)
        indices, *views = self._buffers
        self._static_step_count += 1
        if self._may_capture and self._static_step_count == CAPTURED_STEP - 1:
            self._may_capture = self._run_trial_step(indices, views, trusted)
            return
        if self._may_capture and self._static_step_count == CAPTURED_STEP:
            self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            # The loader's threads use the device during the capture.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.compute_step(indices, views, trusted)
        if self.graph:
            self.graph.replay()
        else:
            self.compute_step(indices, views, trusted)

    def _run_trial_step(self, indices: Tensor, views: list[Tensor], trusted: np.ndarray) -> bool:
        """Runs an eager step. Returns whether it can be captured: some backbones synchronise."""
        torch.cuda.reset_peak_memory_stats(self.device)
        allocated = torch.cuda.memory_allocated(self.device)  # such as a resident data set
        with warnings.catch_warnings(record=True, action="always") as caught:
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.compute_step(indices, views, trusted)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        memory = torch.cuda.get_device_properties(self.device).total_memory
        step_bytes = torch.cuda.max_memory_allocated(self.device) - allocated
        fits_in_memory = step_bytes < MAX_CAPTURED_MEMORY_SHARE * memory
        synchronises = any("called a synchronizing" in str(entry.message) for entry in caught)
        return fits_in_memory and not synchronises

    def compute_step(self, indices: Tensor, views: Sequence[Inputs], trusted: np.ndarray) -> None:
        labels = self.task.labels[indices]
        step = Step(self.learners, views, labels, indices, trusted, self._epoch, self._random)
        loss = self.phase.loss(step)
        self.optimizer.step(loss)
        self.totals[0].add_(loss.detach())
        self.totals[1].add_(step.kept)
