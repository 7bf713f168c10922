"""Figure 1: an MLP fits the noise in y = x + N(0, 1), and its first nested channels do not."""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.common import print_table
from coteach import NestedDropout

CHANNELS, CUTS = 128, (1, 10, 100)
PANELS = ["MLP", *(f"Nested, k = {k}" for k in CUTS)]
X = torch.linspace(0, 10, 64)[:, None]


def initialise_layers(align_signs: bool) -> list[Tensor]:
    """PyTorch's default weights, as (input, output) matrices and biases.

    With x ≥ 0 a channel's pre-activation has nearly one sign, so many channels start dead, and with
    y ≥ 0 those with a negative output weight soon die. `align_signs` flips signs to prevent both.
    """
    first, second, last = nn.Linear(1, 64), nn.Linear(64, CHANNELS), nn.Linear(CHANNELS, 1)
    with torch.no_grad():
        if align_signs:
            signs = second(first(X).relu()).mean(0).sign()
            second.weight *= signs[:, None]
            second.bias *= signs
            last.weight.abs_()
        return [
            part for layer in (first, second, last) for part in (layer.weight.T, layer.bias[None])
        ]


class StackedMlps(nn.Module):
    """One independent MLP for each seed, trained side by side."""

    def __init__(self, layers_by_seed: list[list[Tensor]]) -> None:
        super().__init__()
        stacked = map(torch.stack, zip(*layers_by_seed, strict=True))
        self.parts = nn.ParameterList(part.detach() for part in stacked)

    def compute_channels(self) -> Tensor:
        """(seeds, points, channels)"""
        first_weight, first_bias, weight, bias, *_ = self.parts
        return torch.baddbmm(bias, (X * first_weight + first_bias).relu(), weight).relu()

    def forward(self, k: Tensor) -> Tensor:
        weight = self.parts[4] * (torch.arange(CHANNELS)[:, None] < k.view(-1, 1, 1))
        return torch.baddbmm(self.parts[5], self.compute_channels(), weight)


def train_models(
    seed_count: int, epochs: int, align_signs: bool, nested: bool
) -> tuple[StackedMlps, Tensor]:
    """The paper names no optimiser; this is Adam at its default rate, on the whole set at once."""
    targets, layers = [], []
    for seed in range(seed_count):
        torch.manual_seed(seed)
        targets.append(X + torch.randn_like(X))
        layers.append(initialise_layers(align_signs))
    model, y = StackedMlps(layers), torch.stack(targets)
    probabilities = NestedDropout(CHANNELS, sigma=200).probabilities
    draws = 1 + np.random.default_rng(0).choice(CHANNELS, (epochs, seed_count), p=probabilities)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for k in torch.from_numpy(draws if nested else np.full_like(draws, CHANNELS)):
        optimizer.zero_grad()
        (model(k) - y).square().mean((1, 2)).sum().backward()
        optimizer.step()
    return model.requires_grad_(False), y


def plot_curves(y: Tensor, curves: Tensor, path: str) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, title, curve in zip(figure.subplots(1, 4, sharey=True), PANELS, curves, strict=True):
        axes.plot(X, y, ".", X, X, "k:", X, curve, markersize=4)
        axes.set(title=title, xlabel="x")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=100_000)
    parser.add_argument("--plot", default="docs/images/toy-regression.png")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for align_signs in (True, False):
        plain, y = train_models(arguments.seeds, arguments.epochs, align_signs, nested=False)
        nested, _ = train_models(arguments.seeds, arguments.epochs, align_signs, nested=True)
        curves = [plain(torch.tensor(CHANNELS)), *(nested(torch.tensor(k)) for k in CUTS)]
        errors = torch.stack([(curve - X).square().mean((1, 2)) for curve in curves], 1)
        active_counts = (nested.compute_channels()[..., 0] > 0).sum(1).tolist()
        rows = zip(
            [*range(len(y)), "mean"], [*errors, errors.mean(0)], [*active_counts, ""], strict=True
        )
        print_table(
            [
                f"Seed, {'aligned' if align_signs else 'default'} signs",
                *PANELS,
                "Points where channel 1 is active",
            ],
            ([seed, *(f"{error:.2f}" for error in row), count] for seed, row, count in rows),
        )
        if align_signs:
            plot_curves(y[0], torch.stack(curves)[:, 0], arguments.plot)


if __name__ == "__main__":
    main()
