"""The results of `compare`, as a table of mean ± standard deviation and as a plot."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from coteach.data.safe_csv import format_csv
from coteach.files import write_atomically, write_file

_MEASURES = ["accuracy", "balanced_accuracy", "k_star", "seconds"]


class RunResult(TypedDict):
    """The metrics of one run. Its keys are stored in `result.json`."""

    seed: int
    accuracy: float
    balanced_accuracy: float
    validation: float
    k_star: int
    seconds: float
    accuracy_by_k: list[float]


@dataclass(frozen=True)
class Cell:
    """The runs of one combination of the varied settings.

    Attributes:
        settings: The value of each varied setting.
        searched: The values that the hyperparameter search selected; empty without a search.
        runs: One result per seed.
    """

    settings: dict[str, Any]
    searched: dict[str, Any]
    runs: list[RunResult]

    def compute_statistics(self, measure: str) -> tuple[float, float]:
        """Return the mean and sample standard deviation (0 for one seed) of `measure`, a scalar key
        of `RunResult`."""
        values: list[Any] = [run.get(measure) for run in self.runs]
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0

    def format_measure(self, measure: str) -> str:
        """Return `measure` as "mean ± standard deviation", with accuracies in percent."""
        scale = 100 if measure.endswith("accuracy") else 1
        return "{:.1f} ± {:.1f}".format(
            *(scale * value for value in self.compute_statistics(measure))
        )


@dataclass(frozen=True)
class Comparison:
    """The result of `coteach.compare`. `str()` of it is the table of `format_markdown`.

    Attributes:
        cells: One `Cell` per combination of the varied settings, in the order of the grid. Each has
            its `settings`, the `searched` values, and `runs`, the metrics of each seed.
        scored_on: A description of the labels on which the accuracies were measured.
    """

    cells: list[Cell]
    scored_on: str

    def format_markdown(self) -> str:
        """Return a Markdown table with one row per cell: its settings, and the mean ± standard
        deviation over seeds of accuracy, balanced accuracy, k* and seconds."""
        header = [*self.cells[0].settings, "accuracy (%)", "balanced (%)", "k*", "seconds"]
        rows = [
            [*map(str, cell.settings.values()), *map(cell.format_measure, _MEASURES)]
            for cell in self.cells
        ]
        if any(cell.searched for cell in self.cells):
            header.append("searched")
            rows = [
                [*row, _format_settings(cell.searched)]
                for row, cell in zip(rows, self.cells, strict=True)
            ]
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = [header, ["-" * width for width in widths], *rows]
        table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
        return "\n".join(
            [*table, "", f"Over {len(self.cells[0].runs)} seeds, scored on {self.scored_on}.", ""]
        )

    def write(self, directory: Path) -> None:
        """Write `results.csv`, `results.md` and `results.png`, replacing any existing ones.

        Args:
            directory: The output directory, which is created if it is missing.

        Raises:
            OSError: If a file cannot be written.
        """
        metric_columns = [f"{measure}_{part}" for measure in _MEASURES for part in ("mean", "std")]
        rows = (
            [*map(str, cell.settings.values()), str(len(cell.runs))]
            + [
                f"{value:.6g}"
                for measure in _MEASURES
                for value in cell.compute_statistics(measure)
            ]
            + [_format_settings(cell.searched)]
            for cell in self.cells
        )
        write_file(
            directory / "results.csv",
            format_csv([*self.cells[0].settings, "seeds", *metric_columns, "searched"], rows),
        )
        write_file(directory / "results.md", self.format_markdown())
        self._write_plot(directory / "results.png")

    def _write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 1.2 + 0.3 * len(self.cells)), layout="constrained")
        axes = figure.subplots()
        means, deviations = zip(
            *(cell.compute_statistics("accuracy") for cell in self.cells), strict=True
        )
        indices = range(len(self.cells))
        axes.errorbar(
            [100 * m for m in means],
            indices,
            xerr=[100 * d for d in deviations],
            fmt="o",
            capsize=3,
        )
        axes.set_yticks(
            indices, [_format_settings(cell.settings) for cell in self.cells], parse_math=False
        )
        axes.set(
            xlabel="Accuracy (%), mean ± standard deviation", ylim=(len(self.cells) - 0.5, -0.5)
        )
        axes.grid(alpha=0.3)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=130)

    def __str__(self) -> str:
        return self.format_markdown()


def _format_settings(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
