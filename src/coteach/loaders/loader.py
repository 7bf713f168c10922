"""Reads, decodes and uploads images, for training, feature extraction and `predict`."""

import contextlib
import itertools
import math
import tempfile
import uuid
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch

from coteach.data.images import Preprocessing
from coteach.loaders.decoding import (
    MAX_DEFERRED_SCALE,
    MAX_RESIDENT_SCALE,
    DecodedChunk,
    Item,
    decode_chunk,
    prefetch_items,
)
from coteach.loaders.transforms import PackedImages
from coteach.parallel import count_cores, create_process_pool

CHUNK_SIZE = 64
# Threads contend for the GIL in Pillow's Python code. From these sizes, processes are faster.
MIN_CORES_FOR_PROCESSES, MIN_IMAGES_FOR_PROCESSES = 4, 2000


def should_use_processes(device: torch.device, image_count: int) -> bool:
    is_large = count_cores() >= MIN_CORES_FOR_PROCESSES and image_count >= MIN_IMAGES_FOR_PROCESSES
    return device.type == "cuda" and is_large


class ImageLoader:
    """A context manager. Several threads may load at once."""

    def __init__(
        self, preprocessing: Preprocessing, device: torch.device, image_count: int
    ) -> None:
        self.preprocessing, self.device = preprocessing, device
        self._pool: Executor = ThreadPoolExecutor(count_cores())
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        if should_use_processes(device, image_count):
            self._pool = create_process_pool(count_cores())
            self._directory = tempfile.TemporaryDirectory(prefix="coteach-")
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._directory is None:
            self._pool.shutdown(cancel_futures=True)
        else:
            self._pool.shutdown()  # loky's takes no `cancel_futures`.
            self._directory.cleanup()

    def get_prefetch_count(self, batch_size: int) -> int:
        """Returns the number of batches that gives every worker two chunks."""
        return 1 + math.ceil(2 * count_cores() / math.ceil(batch_size / CHUNK_SIZE))

    def load_batch(self, items: Sequence[Item]) -> tuple[PackedImages, dict[int, str]]:
        """Returns the readable images, and errors by index. On a GPU, resizing is deferred."""
        return self._load(
            items, MAX_DEFERRED_SCALE if self.device.type == "cuda" else MAX_RESIDENT_SCALE
        )

    def load_resident(self, items: Sequence[Item]) -> tuple[PackedImages, dict[int, str]]:
        """As `load_batch`, for images that stay on the device. Only small ones are not resized."""
        return self._load(items, MAX_RESIDENT_SCALE)

    def _load(
        self, items: Sequence[Item], max_deferred_scale: float
    ) -> tuple[PackedImages, dict[int, str]]:
        if self._copy_stream:  # A new thread starts on GPU 0.
            torch.cuda.set_device(self._copy_stream.device)
        futures: deque[Future[DecodedChunk]] = deque()
        for part in itertools.batched(prefetch_items(items), CHUNK_SIZE):
            if len(futures) >= 2 * count_cores():  # Bounds the downloads that wait in memory.
                futures[-2 * count_cores()].result()
            arguments = part, self.preprocessing, max_deferred_scale, self._make_path()
            futures.append(self._pool.submit(decode_chunk, *arguments))
        shapes, parts = [np.empty((0, 4), int)], []
        failures: dict[int, str] = {}
        with (
            torch.cuda.stream(self._copy_stream) if self._copy_stream else contextlib.nullcontext()
        ):
            for index in range(len(futures)):
                chunk = futures.popleft().result()
                shapes.append(chunk.shapes)
                failures |= {index * CHUNK_SIZE + n: reason for n, reason in chunk.failures.items()}
                parts.append(self._upload_chunk(chunk))
            images = PackedImages.pack(parts, np.concatenate(shapes), self.device)
            if self._copy_stream:
                copied = torch.cuda.Event(blocking=True)
                copied.record()
                copied.synchronize()
        return images, failures

    def _make_path(self) -> Path | None:
        return Path(self._directory.name, uuid.uuid4().hex) if self._directory else None

    def _upload_chunk(self, chunk: DecodedChunk) -> torch.Tensor:
        byte_count, is_cuda = 3 * int(chunk.shapes[:, :2].prod(1).sum()), self.device.type == "cuda"
        buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=is_cuda)
        if isinstance(chunk.pixels, Path):
            with chunk.pixels.open("rb") as file:
                file.readinto(buffer.numpy().data)
            chunk.pixels.unlink()
        else:
            buffer.numpy()[:] = chunk.pixels
        return buffer.to(self.device, non_blocking=is_cuda)
