"""An inference engine that runs a PyTorch module, for GPUs and for half precision."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from coteach.data.images import Preprocessing
from coteach.data.sources import Source
from coteach.distributed.batch_norm import find_batch_norms
from coteach.errors import UnreadableImageError
from coteach.inference.engines import Outcome
from coteach.loaders.decoding import prefetch_items
from coteach.loaders.loader import ImageLoader
from coteach.loaders.transforms import crop_centres
from coteach.models.hardware import autocast, translate_memory_errors
from coteach.models.trunk import Backbone
from coteach.parallel import map_ordered

MAX_CUDA_BATCH_SIZE = 512
ACTIVATION_BYTES_PER_PIXEL = 2000  # an upper bound for large backbones


class PendingBatch(NamedTuple):
    outputs: Tensor  # on the host, and valid once the event `copied` has completed
    copied: torch.cuda.Event | None
    failures: dict[int, str]

    def wait_for_outcomes(self) -> list[Outcome]:
        if self.copied:
            self.copied.synchronize()
        outcomes: list[Outcome] = list(self.outputs.numpy().copy())  # Frees the pinned buffer.
        for index, reason in sorted(self.failures.items()):
            outcomes.insert(index, UnreadableImageError(reason))
        return outcomes


def _find_backbones(module: nn.Module) -> list[Backbone]:
    return [part for part in module.modules() if isinstance(part, Backbone)]


class TorchEngine:
    @translate_memory_errors()
    def __init__(self, module: nn.Module, device: torch.device, precision: str) -> None:
        self.module, self.device, self.precision = module.to(device).eval(), device, precision
        # Autocast converts around every layer norm. Batch norm's statistics need float32.
        has_batch_norm = any(map(find_batch_norms, _find_backbones(module)))
        if device.type == "cuda" and precision == "bfloat16" and not has_batch_norm:
            self.module, self.precision = copy.deepcopy(self.module), "float32"
            for backbone in _find_backbones(self.module):
                backbone.cast_body(torch.bfloat16)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.compute_outputs(torch.from_numpy(pixels).to(self.device)).cpu().numpy()

    @translate_memory_errors()
    def compute_outputs(self, pixels: Tensor) -> Tensor:
        with torch.inference_mode(), autocast(self.device, self.precision):
            outputs: Tensor = self.module(pixels)
        return outputs.float()

    def iterate_batches(
        self, preprocessing: Preprocessing, sources: Sequence[Source | bytes]
    ) -> Iterator[list[Outcome]]:
        """Yield each batch's outcomes. One is queued ahead, to overlap device and host work."""
        size, batch_size = preprocessing.size, self._choose_batch_size(preprocessing.size)
        batches = itertools.batched(prefetch_items(sources), batch_size)
        pending: deque[PendingBatch] = deque()
        with ImageLoader(preprocessing, self.device, len(sources)) as loader:
            prefetch_count = loader.get_prefetch_count(batch_size)
            for images, failures in map_ordered(loader.load_batch, batches, prefetch_count):
                pending.append(self._start_batch(crop_centres(images, size), failures))
                if len(pending) > 1:
                    yield pending.popleft().wait_for_outcomes()
        yield from (batch.wait_for_outcomes() for batch in pending)

    def _start_batch(self, pixels: Tensor, failures: dict[int, str]) -> PendingBatch:
        if not len(pixels):
            return PendingBatch(torch.empty(0), None, failures)
        outputs = self.compute_outputs(pixels).to("cpu", non_blocking=pixels.is_cuda)
        copied = torch.cuda.Event(blocking=True) if pixels.is_cuda else None
        if copied:
            copied.record(torch.cuda.current_stream(self.device))
        return PendingBatch(outputs, copied, failures)

    def _choose_batch_size(self, image_size: int) -> int:
        if self.device.type != "cuda":
            return 8 if self.device.type == "cpu" else 128
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return int(
            np.clip(memory // (ACTIVATION_BYTES_PER_PIXEL * image_size**2), 8, MAX_CUDA_BATCH_SIZE)
        )
