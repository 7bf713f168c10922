"""Tuned plain PyTorch: bfloat16, channels-last, a fused optimiser, and a DataLoader on every core
that sends bytes through pinned memory. It imports nothing of coteach."""

import itertools
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

WARM_UP_STEPS = 5


class Images(torch.utils.data.Dataset):
    """Files, or decoded arrays as torchvision's CIFAR10 holds them."""

    def __init__(self, images: Sequence[Any], steps: list[Any]) -> None:
        self.images, self.transform = images, transforms.Compose([*steps, transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        item = self.images[index]
        image = Image.fromarray(item) if isinstance(item, np.ndarray) else Image.open(item)
        return self.transform(image.convert("RGB")), index % 10


def create_loader(dataset: Images, batch_size: int, device: torch.device) -> Iterable[Any]:
    return torch.utils.data.DataLoader(
        dataset,
        batch_size,
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=device.type == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def normalise(pixels: Tensor, device: torch.device) -> Tensor:
    pixels = pixels.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
    return (pixels - 127.5) / 64


def time_training(
    network: nn.Module, dataset: Images, batch_size: int, frozen_norm: bool, device: torch.device
) -> tuple[float, float]:
    """Images a second over one epoch: from the loader, and from a batch that is on the device."""
    torch.backends.cudnn.benchmark = True
    network.to(device, memory_format=torch.channels_last).train()
    for layer in network.modules():
        if frozen_norm and isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)

    def measure_rate(batches: Iterable[Any]) -> float:
        start_time, count = time.perf_counter(), 0
        for pixels, labels in batches:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                logits = network(normalise(pixels, device))
                loss = nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
            count += len(labels)
        loss.item()
        return count / (time.perf_counter() - start_time)

    loader = create_loader(dataset, batch_size, device)
    resident = [tensor.to(device) for tensor in next(iter(loader))]
    measure_rate([resident] * WARM_UP_STEPS)
    resident_rate = measure_rate(itertools.repeat(resident, len(dataset) // batch_size))
    batches = iter(loader)  # Discards the prefetched batches, before the clock starts.
    return measure_rate(batches), resident_rate


def time_features(model: nn.Module, paths: Sequence[str], size: int, device: torch.device) -> float:
    """Images a second, from starting the workers to the last feature on the host."""
    resize = transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model.to(device, dtype).eval()
    with torch.inference_mode():
        model(torch.zeros(min(256, len(paths)), 3, size, size, device=device, dtype=dtype))
        start_time = time.perf_counter()
        loader = create_loader(Images(paths, [resize]), 256, device)
        torch.cat([model(normalise(pixels, device).to(dtype)) for pixels, _ in loader]).cpu()
    return len(paths) / (time.perf_counter() - start_time)
