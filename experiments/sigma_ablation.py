"""Table 3 on cifar10n `worst` with frozen features: σ, k*, and accuracy after each stage."""

from matplotlib.figure import Figure

import coteach
from benchmarks.common import RESULTS, parse_column, print_table
from coteach.report.comparison import Cell

SIGMAS = [18, 35, 71, 106, 177]  # The authors' 25 to 250, in the paper's formula.


def run_cells(**vary: list[object]) -> list[Cell]:
    data = parse_column("cifar10n:worst")
    shared = {"test": data.get_path("test"), "label_column": data.name, "out": RESULTS / "sigma"}
    return coteach.compare(data.get_path("train"), vary, readouts="output", **shared).cells


def main() -> None:
    both = run_cells(method=["ce", "ce-coteaching"]) + run_cells(
        sigma=SIGMAS, method=["nested", "nested-coteaching"]
    )
    pairs = list(zip(["CE", *SIGMAS], both[::2], both[1::2], strict=True))
    print_table(
        ["σ", "k\\*", "Stage 1", "k\\*", "Both stages"],
        (
            [name, *(cell.format_measure(m) for cell in pair for m in ("k_star", "accuracy"))]
            for name, *pair in pairs
        ),
    )
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for sigma, first, _ in pairs[1:]:
        by_k = first.runs[0]["accuracy_by_k"]
        axes.plot(
            range(1, len(by_k) + 1), [100 * accuracy for accuracy in by_k], label=f"σ = {sigma}"
        )
    axes.set(
        xscale="log",
        xlabel="channels kept, k",
        ylabel="accuracy on held-out noisy labels (%)",
        ylim=(50, 61),
    )
    axes.legend()
    figure.savefig("docs/images/accuracy-by-k.png", dpi=90)


if __name__ == "__main__":
    main()
