"""A plain PyTorch loop in the manner of the authors' code: float32, a DataLoader, Nested Dropout
as a mask, and a loop over k at each validation. It imports nothing of coteach."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision import datasets, models, transforms

CHANNELS = 512


def count_correct_by_k(
    features: list[Tensor], classifiers: list[nn.Linear], labels: Tensor
) -> list[int]:
    masks = torch.ones(CHANNELS, CHANNELS, device=labels.device).tril()
    return [
        int(
            (
                sum(c(f * mask) for f, c in zip(features, classifiers, strict=True)).argmax(1)
                == labels
            ).sum()
        )
        for mask in masks
    ]


def time_epochs(
    directory: Path, batch_size: int, sigma: float, forget_rate: float
) -> tuple[float, float]:
    """One epoch of each stage, with its validation, for the CIFAR ResNet-18."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    augmented = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]

    def create_loader(split: str, first: list[nn.Module]) -> torch.utils.data.DataLoader:
        steps = transforms.Compose([*first, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
        images = datasets.ImageFolder(directory / split, steps)
        return torch.utils.data.DataLoader(
            images, batch_size, shuffle=split == "train", num_workers=2
        )

    train, val = create_loader("train", augmented), create_loader("val", [])
    trunks = nn.ModuleList(models.resnet18() for _ in range(2))
    for trunk in trunks:
        trunk.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        trunk.maxpool = trunk.fc = nn.Identity()
    heads = nn.ModuleList(nn.Linear(CHANNELS, 10, bias=False) for _ in range(2))
    both = nn.ModuleList([trunks, heads]).to(device)
    optimizer = torch.optim.SGD(both.parameters(), 1e-3, momentum=0.9, weight_decay=5e-4)
    masks = torch.ones(CHANNELS, CHANNELS, device=device).tril()
    probabilities = np.exp(-(np.arange(1, CHANNELS + 1) ** 2) / (2 * sigma**2))
    random = np.random.default_rng(0)

    def take_step(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    @torch.no_grad()
    def validate(count: int) -> None:
        both.eval()
        parts = [([trunk(x.to(device)) for trunk in trunks[:count]], y) for x, y in val]
        features = [torch.cat([part[n] for part, _ in parts]) for n in range(count)]
        count_correct_by_k(
            features, list(heads[:count]), torch.cat([y for _, y in parts]).to(device)
        )

    started = time.perf_counter()
    for images, labels in train:
        mask = masks[random.choice(CHANNELS, p=probabilities / probabilities.sum())]
        take_step(cross_entropy(heads[0](trunks[0](images.to(device)) * mask), labels.to(device)))
    validate(1)
    first = time.perf_counter() - started

    for layer in both.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
    for images, labels in train:
        mask, losses = masks[random.choice(CHANNELS, p=probabilities / probabilities.sum())], []
        for n, (x, y) in enumerate(
            zip(images.to(device).chunk(2), labels.to(device).chunk(2), strict=True)
        ):
            with torch.no_grad():
                ranked = cross_entropy(heads[n](trunks[n](x)), y, reduction="none").argsort()
            kept = ranked[: round((1 - forget_rate) * len(y))]
            losses.append(cross_entropy(heads[1 - n](trunks[1 - n](x[kept]) * mask), y[kept]))
        take_step(sum(losses))
    validate(2)
    return first, time.perf_counter() - started - first
