"""The default method with each of its parts removed in turn."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.common import parse_column, print_table
from benchmarks.on_features import load_arrays, run_trial
from benchmarks.scoring import average_scores
from coteach.methods import Auto, two_stage
from coteach.methods.base import Step

SEED_COUNT = 2
COLUMNS = [
    *("cifar10n-5000:worst", "cifar10n:aggregate", "cifar100:noisy"),
    *("clothing:uniform", "clothing:lookalike"),
]


class AutoOnGivenLabels(Auto):
    def compute_targets(self, step: Step) -> torch.Tensor:
        return self.get_one_hot_labels()[step.indices]


class AutoWithoutSmoothing(Auto):
    label_smoothing = 0


class AutoDroppingRejected(Auto):
    compute_stage2_loss = two_stage.CeCoteaching.compute_stage2_loss


class AutoWithoutStage2(Auto):
    phases = two_stage.CrossEntropy.phases


# Keyword arguments of `run_trial`.
ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the posterior as target": {"method": AutoOnGivenLabels},
    "label smoothing": {"method": AutoWithoutSmoothing},
    "feature jitter": {"jitter": 0},
    "keeping the rejected in stage 2": {"method": AutoDroppingRejected},
    "stage 2": {"method": AutoWithoutStage2},
}


def measure_training_rows(specs: list[str]) -> Iterator[list[object]]:
    for name, options in ABLATIONS.items():
        scores = [
            average_scores([run_trial(data, seed, **options) for seed in range(SEED_COUNT)])
            for data in map(load_arrays, map(parse_column, specs))
        ]
        yield [name, *(s["accuracy"] for s in scores)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("columns", nargs="*", default=COLUMNS, metavar="SET:COLUMN")
    arguments = parser.parse_args()
    print_table(
        ["Without (accuracy)", *arguments.columns], measure_training_rows(arguments.columns)
    )
