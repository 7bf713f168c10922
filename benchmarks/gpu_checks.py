"""Each CUDA path against the CPU's result. A check yields (name, difference, tolerance)."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch

import coteach
from benchmarks.gpu_data import CLASS_COUNT, write_random_weights, write_table
from coteach.config.runtime import resolve_runtime
from coteach.data.images import Preprocessing
from coteach.data.sources import Source
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.loaders import image_feed
from coteach.loaders.loader import ImageLoader
from coteach.loaders.transforms import crop_randomly
from coteach.methods import METHODS
from coteach.models.k_star import count_correct_by_k
from coteach.models.trunk import Backbone
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FineTuneMode
from coteach.training.store import Store

Comparison = tuple[str, float, float]  # name, difference, tolerance

ROW_COUNT = 200
UPDATE_TOLERANCE = 0.05  # Training that does nothing scores 1.
FINETUNE = {
    "validation_share": 0,  # The last epoch is kept, so a tie cannot select another.
    "finetune": True,
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 32,
    "audit": False,
    "method": "nested-coteaching",
    "forget_rate": 0.2,
    "channels": 16,
    "optimizer": "sgd",
    "epochs": 2,
    "precision": "float32",
    "dropout": 0,
    "warmup_steps": 0,
}


@dataclass(frozen=True)
class Workload:
    directory: Path
    paths: list[str]
    labels: np.ndarray
    weights: str
    device: torch.device

    def create_labels(self, count: int) -> Labels:
        labels, rows = self.labels[:count], np.arange(count)
        return Labels(CLASS_COUNT, labels, labels[:0], rows, rows < 0, None)

    def list_sources(self, count: int) -> list[Source]:
        return list(map(Source, self.paths[:count]))


def force_streaming() -> contextlib.AbstractContextManager[Any]:
    return patch.object(image_feed, "get_resident_budget", lambda _: 0)


def check_pixels(workload: Workload) -> Iterator[Comparison]:
    sources, draws = (
        workload.list_sources(ROW_COUNT),
        np.random.default_rng(0).random((ROW_COUNT, 3)),
    )
    for shape in (Preprocessing(196), Preprocessing(224, 256)):
        with ImageLoader(shape, torch.device("cpu"), 0) as loader:
            expected = crop_randomly(loader.load_batch(sources)[0], shape.size, 4, True, draws)
        with ImageLoader(shape, workload.device, len(workload.paths)) as loader:
            for load, tolerance in ((loader.load_resident, 0), (loader.load_batch, 2)):
                actual = crop_randomly(load(sources)[0], shape.size, 4, True, draws).cpu()
                difference = float((actual.int() - expected).abs().max())
                yield f"pixels, {load.__name__}, size {shape.size}", difference, tolerance


def check_k_star(workload: Workload) -> Iterator[Comparison]:
    torch.manual_seed(0)
    arguments = (
        torch.rand(2, 9000, 512),
        torch.randn(2, 10, 512),
        torch.randn(10),
        torch.randint(10, (9000,)),
    )
    actual = count_correct_by_k(*(tensor.to(workload.device) for tensor in arguments)).cpu()
    yield "k* search, rows", float((actual - count_correct_by_k(*arguments)).abs().max()), 1


def check_features(workload: Workload) -> Iterator[Comparison]:
    def compute_features(device: str, precision: str) -> np.ndarray:
        backbone = load_frozen_backbone(workload.weights, 196, resolve_runtime(device, precision))
        return extract_features(workload.list_sources(32), backbone).values.astype(float)

    with patch("coteach.features.conversion.GraphRequest.convert_in_background"):
        expected = compute_features(
            "cpu", "bfloat16" if workload.device.type == "cpu" else "float32"
        )
        for precision, tolerance in (("float16", 0.02), ("bfloat16", 0.15)):
            error = np.linalg.norm(compute_features(workload.device.type, precision) - expected)
            yield (
                f"features, {precision}",
                error / np.linalg.norm(expected - expected.mean(0)),
                tolerance,
            )


def flatten_weights(state: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("weight")])


def train_weights(
    workload: Workload, device: str, store: Store | None = None, **overrides: Any
) -> torch.Tensor:
    settings = coteach.Settings(device=device, **FINETUNE | overrides)
    mode = FineTuneMode(
        workload.list_sources(ROW_COUNT), settings, resolve_runtime(device, settings.precision)
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = fit_networks(mode, workload.create_labels(ROW_COUNT), settings, store or Store())
    return flatten_weights(result.model.state_dict())


def compute_update_error(
    workload: Workload, actual: torch.Tensor | None = None, **overrides: Any
) -> float:
    """The distance from the CPU's weights, as a share of how far training moves them."""
    actual = (
        train_weights(workload, workload.device.type, **overrides) if actual is None else actual
    )
    overrides["precision"] = "float32"
    expected = train_weights(workload, "cpu", **overrides)
    initial = train_weights(workload, "cpu", **overrides | {"learning_rate": 1e-11})
    return float((actual - expected).norm() / (expected - initial).norm())


def check_methods(workload: Workload) -> Iterator[Comparison]:
    """The two-stage methods run as CUDA graphs, on two streams."""
    for name in sorted(set(METHODS) - {"auto"}):
        yield f"weights, {name}", compute_update_error(workload, method=name), UPDATE_TOLERANCE


def check_training_options(workload: Workload) -> Iterator[Comparison]:
    for precision in ("bfloat16", "float16"):
        yield f"weights, {precision}", compute_update_error(workload, precision=precision), 0.5
    with force_streaming():
        yield "weights, streamed", compute_update_error(workload), 2 * UPDATE_TOLERANCE
    save_checkpoint = Store.save_checkpoint

    def save_and_interrupt(*arguments: Any) -> None:
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    store, device = Store(Path(tempfile.mkdtemp(dir=workload.directory))), workload.device.type
    with (
        patch.object(Store, "save_checkpoint", save_and_interrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        train_weights(workload, device, store)
    resumed = train_weights(workload, device, store)
    yield "weights, resumed", compute_update_error(workload, resumed), UPDATE_TOLERANCE
    yield (
        "weights, AdamW",
        compute_update_error(workload, optimizer="adamw", learning_rate=1e-4),
        UPDATE_TOLERANCE,
    )
    with patch.object(Backbone, "ends_in_dropout", True):  # two Nested Dropout layers, as in VGG
        yield "weights, two masks", compute_update_error(workload), UPDATE_TOLERANCE


def check_capture(workload: Workload) -> Iterator[Comparison]:
    """Each of the three phases is captured, unless the backbone synchronises, as EdgeNeXt does."""
    for backbone, expected in (("test_resnet", 3), ("edgenext_xx_small", 0)):
        with patch.object(torch.cuda, "graph", wraps=torch.cuda.graph) as capture:
            train_weights(workload, workload.device.type, backbone=backbone)
        expected *= workload.device.type == "cuda"
        yield f"captured graphs, {backbone}", abs(capture.call_count - expected), 0
        capture.reset_mock()  # A graph that is collected during a later capture would abort it.


def check_whole_runs(workload: Workload) -> Iterator[Comparison]:
    """`auto` with its audit, then `predict` on the device against the ONNX graph."""
    table = write_table(
        workload.directory / "small.csv", workload.paths[:ROW_COUNT], workload.labels
    )
    tiny = {"backbone": write_random_weights(workload.directory, "test_vit"), "image_size": 32}
    for name, settings in {
        "frozen": tiny | {"precision": "float32"},
        "cascade": tiny | {"precision": "float32", "cascade": tiny["backbone"]},
        "adapted": tiny | {"adapt": True, "cascade": tiny["backbone"], "readouts": "output,6:max"},
        "auto": tiny | {"finetune": True, "epochs": 2, "audit_backbone": tiny["backbone"]},
        "student": None,
    }.items():
        options = {"out": workload.directory / name, "device": workload.device.type}
        if settings:
            run = coteach.train(table, **options, **settings)
        else:
            teacher = coteach.load(workload.directory / "frozen")
            run = teacher.distill(pretrained=False, epochs=4, batch_size=16, **options)
        actual, expected = (
            [p.confidence for p in run.predict(table, device=kind)]
            for kind in (workload.device.type, "cpu")
        )
        yield f"predict, {name}", float(np.abs(np.subtract(actual, expected)).mean()), 0.02


def check_two_ranks(workload: Workload) -> Iterator[Comparison]:
    """DistributedDataParallel and SyncBatchNorm: over NCCL with two GPUs, else over gloo."""
    table = write_table(
        workload.directory / "small.csv", workload.paths[:ROW_COUNT], workload.labels
    )
    config, out = workload.directory / "ranks.toml", workload.directory / "ranks"
    config.write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in FINETUNE.items())
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = ["-m", "coteach", "train", table, "--config", config, "--out", out]
    subprocess.run(
        [*torchrun, *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"},
        timeout=120,
    )
    actual = flatten_weights(safetensors.torch.load_file(out / "model.safetensors"))
    yield "weights, two ranks", compute_update_error(workload, actual), 2 * UPDATE_TOLERANCE


CHECKS = [
    check_pixels,
    check_k_star,
    check_features,
    check_methods,
    check_training_options,
    check_capture,
    check_whole_runs,
    check_two_ranks,
]
