"""The paper's claim with `--recipe cifar10`: networks trained from scratch on noisy labels.

Test accuracy is recorded for the curves. Epochs and k* are chosen on the held-out training labels.
"""

import argparse
import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import RESULTS, parse_column, print_table
from coteach import Settings
from coteach.config.loading import load_settings
from coteach.config.runtime import resolve_runtime
from coteach.data.noise import inject_noise
from coteach.data.sources import read_bytes, unpack_embedded
from coteach.methods import METHODS
from coteach.methods.base import Method, Phase
from coteach.models.network import Ensemble
from coteach.models.torch_engine import TorchEngine
from coteach.storage import schema
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FineTuneMode
from coteach.training.store import Store

NOISES = ["symmetric", "worst"]
METHOD_NAMES = ["ce", "dropout", "nested", "dropout-coteaching", "nested-coteaching"]
EPOCHS_BETWEEN_TESTS, TEST_BATCH_SIZE = 4, 2000


class Experiment:
    def __init__(self, noise: str, settings: Settings, row_count: int, directory: Path) -> None:
        self.settings, self.directory = settings, directory
        data = parse_column("cifar10n:worst" if noise == "worst" else "cifar10n:clean")
        dataset = data.read("train")
        given, clean = dataset.train.labels[:row_count], None
        if noise == "symmetric":  # As in the recipe, the held-out images keep their labels.
            given, clean = (
                inject_noise(given, dataset.classes, "symmetric:0.2", settings.seed),
                given,
            )
        rows = np.arange(len(given))
        self.labels = Labels(10, given, given[:0], rows, rows < 0, None, clean)
        self.sources = unpack_embedded(dataset.train.sources[:row_count], directory / "images")
        self.mode = FineTuneMode(
            self.sources, settings, resolve_runtime(settings.device, settings.precision)
        )
        test_sources = data.read("test").train.sources[:row_count]
        pixels = np.stack([self.mode.preprocessing(read_bytes(source)) for source in test_sources])
        self.test_pixels = torch.from_numpy(pixels).to(self.mode.device).split(TEST_BATCH_SIZE)
        self.test_labels = torch.from_numpy(data.read_true_labels("test")[:row_count])
        self.curves: dict[str, dict[str, list[tuple[int, float]]]] = {}  # by regulariser and phase

    def score_model(self, model: Ensemble) -> float:
        engine = TorchEngine(model, self.mode.device, self.mode.precision)
        predicted = torch.cat([engine.compute_outputs(part) for part in self.test_pixels]).argmax(1)
        return 100 * float((predicted.cpu() == self.test_labels).float().mean())

    def add_test_passes(self, method: type[Method]) -> type[Method]:
        curves = self.curves.setdefault(method.regulariser, {})

        def record_accuracy(phase: Phase, epoch: Any) -> None:
            if epoch.number % EPOCHS_BETWEEN_TESTS == 0 or epoch.number == phase.schedule.epochs:
                model = Ensemble([epoch.learners[n].network for n in phase.networks])
                curves.setdefault(phase.name, []).append((epoch.number, self.score_model(model)))

        class Tested(method):
            def phases(self) -> list[Phase]:
                hook = functools.partial(functools.partial, record_accuracy)
                return [replace(phase, after_epoch=hook(phase)) for phase in super().phases()]

        return Tested

    def run_method(self, name: str) -> dict[str, Any]:
        """A one-network method reuses the stage 1 of its two-stage form, if that has run."""
        method = METHODS[name]
        store = Store(
            self.directory / name,
            stage1_directories=(self.directory / f"{name}-coteaching" / schema.RESULTS,),
        )
        result = fit_networks(
            self.mode, self.labels, self.settings, store, self.add_test_passes(method)
        )
        curves, model = self.curves[method.regulariser], result.model
        phases = ["stage1-1", "stage2"][: method.network_count]
        return {
            "best": self.score_model(model),
            "last": curves[phases[-1]][-1][1],
            "validation": 100 * result.score.accuracy,
            "k_star": model.k_star,
            "dead_channels": self.count_dead_channels(model),
            "curves": [curves[phase] for phase in phases],
        }

    @torch.no_grad()
    def count_dead_channels(self, model: Ensemble) -> int:
        """Among the first network's first k*: those that are zero on a batch of test images."""
        features: Tensor = model.networks[0].compute_features(self.test_pixels[0], model.k_star)
        return int((features.amax(0) <= 0).sum())


def report_results(directory: Path, plot_path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, noise in zip(figure.subplots(1, 2), NOISES, strict=True):
        results = json.loads((directory / f"{noise}.json").read_text())
        keys = ["best", "last", "validation", "k_star", "dead_channels"]
        print_table(
            [noise, *keys], ([f"`{name}`", *map(results[name].get, keys)] for name in METHOD_NAMES)
        )
        for name in METHOD_NAMES:
            *earlier, curve = results[name]["curves"]
            epochs, accuracies = np.array(curve).T
            axes.plot(epochs + sum(part[-1][0] for part in earlier), accuracies, label=name)
        axes.set(title=noise, xlabel="epoch", ylabel="test accuracy (%)")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(plot_path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", nargs="*", choices=NOISES, default=NOISES)
    parser.add_argument("--schedule-scale", type=float, default=1)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--set", nargs="*", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--out", type=Path, default=RESULTS / "from-scratch")
    parser.add_argument("--plot", default="docs/images/from-scratch.png")
    arguments = parser.parse_args()
    overrides = dict(text.split("=", 1) for text in arguments.set)
    settings = load_settings("cifar10", schedule_scale=arguments.schedule_scale, **overrides)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for noise in arguments.noise:
        with tempfile.TemporaryDirectory() as directory:
            experiment, results = Experiment(noise, settings, arguments.rows, Path(directory)), {}
            for name in reversed(METHOD_NAMES):
                results[name] = experiment.run_method(name)
                (arguments.out / f"{noise}.json").write_text(json.dumps(results))
                print(f"{noise} {name}: {results[name]['best']:.1f}", flush=True)
    if all((arguments.out / f"{noise}.json").exists() for noise in NOISES):
        report_results(arguments.out, arguments.plot)


if __name__ == "__main__":
    main()
