"""Check every CUDA path against the CPU's result, and time it beside plain PyTorch.

It needs no network and no data set: photos and weights are generated. Name parts to run only those.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

import coteach
from benchmarks import gpu_baseline
from benchmarks.common import COTEACH, Stopwatch, print_table, time_peer, time_process
from benchmarks.gpu_checks import CHECKS, Workload, force_streaming
from benchmarks.gpu_data import CLASS_COUNT, write_photos, write_random_weights, write_table
from coteach.config.loading import load_settings
from coteach.config.runtime import resolve_runtime
from coteach.config.settings import DINOV2_SMALL, QUALITIES
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.methods.two_stage import PlainEnsemble
from coteach.models.backbones import load_backbone
from coteach.models.hardware import get_torch_device
from coteach.training.fit import fit_networks
from coteach.training.modes import FineTuneMode
from coteach.training.store import Store

Rows = Iterator[list[object]]

PEER_IMAGE_SIZE, IMAGE_SIZE = 224, QUALITIES["default"][1]
FLIP = transforms.RandomHorizontalFlip()
AUGMENTATIONS = {
    "cifar10": [transforms.RandomCrop(32, padding=4), FLIP],
    "animal10n": [],
    "clothing1m": [transforms.Resize(256), transforms.RandomCrop(224), FLIP],
}


class NestedStage1(PlainEnsemble):
    regulariser = "nested"


def format_row(name: str, rate: float, peer_rate: float, resident_rate: float = 0) -> list[object]:
    resident = f"{resident_rate:,.0f} ({rate / resident_rate:.0%})" if resident_rate else ""
    return [name, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}×", resident]


def time_recipe(workload: Workload, recipe: str, count: int, use_compile: bool = False) -> Rows:
    """Stage 1's epochs after the first, with their validation."""
    short = {"epochs": 3, "warmup_steps": 0, "learning_rate": 1e-4}
    settings = load_settings(recipe, pretrained=False, compile=use_compile, **short)
    settings = replace(settings, balanced_subset=None)
    mode = FineTuneMode(
        workload.list_sources(count), settings, resolve_runtime(settings.device, settings.precision)
    )
    with tempfile.TemporaryDirectory() as directory:
        result = fit_networks(
            mode, workload.create_labels(count), settings, Store(Path(directory)), NestedStage1
        )
    seconds = np.mean([entry["seconds"] for entry in result.history if entry["epoch"] > 1])
    training_count = round(count * (1 - settings.validation_share))

    size, images = mode.preprocessing.size, workload.paths[:training_count]
    if not settings.short_edge:
        decoded = [np.asarray(Image.open(path).resize((size, size))) for path in images[:500]]
        images = [decoded[index % len(decoded)] for index in range(training_count)]
    trunk = load_backbone(mode.backbone, size, pretrained=False)
    hidden = (
        [torch.nn.Linear(trunk.width, settings.channels), torch.nn.ReLU()]
        if settings.channels
        else []
    )
    network = torch.nn.Sequential(
        trunk.body, *hidden, torch.nn.Linear(settings.channels or trunk.width, CLASS_COUNT)
    )
    batch_size = result.plan.batch_size
    whole_batches = images[: max(1, len(images) // batch_size) * batch_size]
    dataset = gpu_baseline.Images(whole_batches, AUGMENTATIONS[recipe])
    rates = gpu_baseline.time_training(
        network, dataset, batch_size, settings.freeze_batch_norm, workload.device
    )
    yield format_row(
        f"`--recipe {recipe}{' --compile' * use_compile}`", training_count / seconds, *rates
    )


def time_cifar10(workload: Workload) -> Rows:
    yield from time_recipe(workload, "cifar10", len(workload.paths))


def time_compiled(workload: Workload) -> Rows:
    yield from time_recipe(workload, "cifar10", len(workload.paths), use_compile=True)


def time_animal10n(workload: Workload) -> Rows:
    yield from time_recipe(workload, "animal10n", len(workload.paths) // 2)


def time_clothing1m(workload: Workload) -> Rows:
    with force_streaming():  # The real set does not fit on the device.
        yield from time_recipe(workload, "clothing1m", len(workload.paths) // 2)


def time_default_run(workload: Workload) -> Rows:
    """Whole processes, from an empty feature cache. The first also converts the backbone."""
    directory, count = workload.directory, len(workload.paths)
    table = write_table(directory / "all.csv", workload.paths, workload.labels)
    small = write_table(directory / "few.csv", workload.paths[:8], workload.labels)
    np.save(labels_path := directory / "labels.npy", workload.labels)
    peer_seconds = time_peer(table, small, labels_path, "--weights", workload.weights).seconds
    command = [*COTEACH, "train", table, "--backbone", workload.weights, "--image-size", IMAGE_SIZE]
    for name in ("the first default run", "a default run"):
        for shard in directory.glob("run-cache/features/*/*"):
            shard.unlink()
        timing = time_process(
            [*command, "--out", directory / "run", "--overwrite"],
            COTEACH_CACHE=directory / "run-cache",
        )
        yield format_row(
            f"{name}, {timing.seconds:.1f} s against {peer_seconds:.1f}",
            count / timing.seconds,
            count / peer_seconds,
        )


def time_inference(workload: Workload) -> Rows:
    """Within the process. Ours includes loading the model; the peer's does not."""
    device, count = workload.device, len(workload.paths)
    peer_rates = {}
    for size in (PEER_IMAGE_SIZE, IMAGE_SIZE):
        model = timm.create_model(DINOV2_SMALL, num_classes=0, img_size=size)
        peer_rates[size] = gpu_baseline.time_features(model, workload.paths, size, device)
    table = write_table(workload.directory / "some.csv", workload.paths[:100], workload.labels)
    run = coteach.train(
        table, workload.directory / "some", backbone=workload.weights, image_size=IMAGE_SIZE
    )
    with Stopwatch() as extraction:
        extract_features(
            workload.list_sources(count), load_frozen_backbone(workload.weights, IMAGE_SIZE)
        )
    with Stopwatch() as prediction:
        run.predict(Path(workload.paths[0]).parent, device=device.type)
    for name, stopwatch in (("features", extraction), ("`predict`", prediction)):
        for size, rate in peer_rates.items():
            yield format_row(
                f"{name}, against timm at {size} pixels", count / stopwatch.seconds, rate
            )


TIMINGS = [
    time_cifar10,
    time_animal10n,
    time_clothing1m,
    time_inference,
    time_default_run,
    time_compiled,
]


def main() -> None:
    names = [part.__name__ for part in (*CHECKS, *TIMINGS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"prefixes of: {', '.join(names)}")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--device", default="cuda", help="cpu tests the script itself")
    arguments = parser.parse_args()
    device, failures = get_torch_device(resolve_runtime(arguments.device)), []

    def run_parts(parts: list, workload: Workload) -> Iterator[list[object]]:
        for part in parts:
            if part.__name__.startswith(tuple(arguments.parts or [""])):
                start_time = time.perf_counter()
                try:
                    yield from part(workload)
                except Exception:  # The remaining parts still run.
                    failures.append(part.__name__)
                    traceback.print_exc()
                print(f"{part.__name__}: {time.perf_counter() - start_time:.0f} s", file=sys.stderr)

    def judge_comparison(name: str, difference: float, tolerance: float) -> list[object]:
        is_passed = difference <= tolerance
        failures.extend([] if is_passed else [name])
        return [name, f"{difference:.2g}", f"{tolerance:g}", "pass" if is_passed else "FAIL"]

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["COTEACH_CACHE"] = str(directory / "cache")
        photos = write_photos(directory / "photos", arguments.images)
        workload = Workload(directory, *photos, write_random_weights(directory), device)
        print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", torch.__version__)
        header = ["Check", "Difference", "Tolerance", "Result"]
        print_table(header, (judge_comparison(*row) for row in run_parts(CHECKS, workload)))
        header = ["Images a second", "coteach", "Plain PyTorch", "Ratio", "Resident tensors"]
        print_table(header, run_parts(TIMINGS, workload))
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
