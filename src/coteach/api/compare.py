"""`coteach.compare`: a grid of settings over several seeds."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from coteach import distributed
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings, parse_settings
from coteach.config.settings import Settings
from coteach.errors import UsageError, format_parameter
from coteach.files import expand_path
from coteach.methods import get_method
from coteach.pipeline.grid import GridRunner
from coteach.pipeline.read import Data
from coteach.progress import logger
from coteach.report.comparison import Cell, Comparison

Grid = Mapping[str, Sequence[Any]]


def compare(
    data: Data,
    vary: Grid,
    *,
    seeds: int = 3,
    test: Data | None = None,
    search: Grid | None = None,
    out: str | Path = "runs/compare",
    settings: Settings | None = None,
    recipe: str | None = None,
    config: str | Path | None = None,
    **overrides: Unpack[SettingKeywords],
) -> Comparison:
    """Train every combination of the values in `vary`, once for each seed. Repeat it to resume.

    Args:
        data: As for `train`.
        vary: The values to compare, by setting.
        seeds: How many seeds each combination is trained with.
        test: Labelled data to score on. By default the test split, or else a fifth of `data`.
        search: Values tried in each cell on the first seed; the best on validation data is kept.
        out: The directory for the table, the plot and each finished result.
        settings, recipe, config, **overrides: The settings of every run, as for `train`.

    Returns:
        The result of each run, and their means by combination.

    Raises:
        CoteachError: If the data or a setting is invalid, or if no test image is labelled.
    """
    if seeds < 1 or not vary or not all(vary.values()):
        raise UsageError("compare needs at least one seed, and at least one value to vary")
    if overrides.get("audit"):
        raise UsageError("compare writes no labels.csv; use train for the audit")
    base = replace(load_settings(recipe, config, settings, **overrides), audit=False)
    if base.time_limit:
        raise UsageError(f"{format_parameter('time_limit')} is for one run of train or audit")
    combinations, options = _expand_grid(vary), _expand_grid(search or {})
    # An invalid last cell must fail before the first one trains.
    methods = [get_method(replace(base, **values).method) for values in combinations]

    def run_grid() -> Comparison:
        runner, cells = GridRunner(data, test, expand_path(out)), []
        for values, method in zip(combinations, methods, strict=True):
            first = replace(base, **values)
            best = max(
                options if method.searchable else [{}],
                key=lambda option: runner.get_result(replace(first, **option))["validation"],
            )
            runs = [
                runner.get_result(replace(first, **best, seed=first.seed + n)) for n in range(seeds)
            ]
            cells.append(Cell(values, best, runs))
            logger.info(f"{values}: {cells[-1].compute_statistics('accuracy')[0]:.1%}")
        comparison = Comparison(cells, runner.scored_on)
        comparison.write(expand_path(out))
        return comparison

    return distributed.run_coordinator(run_grid, base.device)


def _expand_grid(grid: Grid) -> list[dict[str, Any]]:
    products = itertools.product(*grid.values())
    return [parse_settings(dict(zip(grid, values, strict=True))) for values in products]
