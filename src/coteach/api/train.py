"""`coteach.train`."""

import time
from pathlib import Path
from typing import Unpack

from coteach.api.run import Run, complete_run
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.config.settings import Settings
from coteach.files import expand_path
from coteach.pipeline.corrections import Corrections
from coteach.pipeline.job import Job, run_job
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.read import Data
from coteach.pipeline.repeat import resolve_repetition


def train(
    data: Data,
    out: str | Path | None = None,
    *,
    settings: Settings | None = None,
    recipe: str | None = None,
    config: str | Path | None = None,
    corrections: Corrections | None = None,
    stage1: str | Path | None = None,
    overwrite: bool = False,
    **overrides: Unpack[SettingKeywords],
) -> Run:
    """Train on `data`, audit its labels, and write a run directory. An interrupted call resumes.

    Args:
        data: The path or URL of a directory, an archive or a table; a pandas frame; or a Hugging
            Face data set.
        out: The run directory; by default the next free one of runs/NAME, runs/NAME-2…
        settings: The base settings, which `recipe`, `config` and then `overrides` update.
        recipe: One of the paper's: clothing1m, animal10n, cifar10 or cifar100.
        config: A TOML file of settings, or the `run.json` of a run whose settings to repeat.
        corrections: Reviewed labels: a dict, or a table or frame with `image` and `label`.
        stage1: An earlier run whose stage 1 to start from.
        overwrite: Replace a finished run in `out`, keeping its corrections.
        **overrides: Any field of `coteach.Settings`.

    Returns:
        The finished run.

    Raises:
        CoteachError: If the data or a setting is invalid, if `out` is in use, or if a backbone's
            weights cannot be had.
    """
    start_time = time.monotonic()
    settings = load_settings(recipe, config, settings, **overrides)
    repetition = resolve_repetition(data, config, settings, overrides)
    corrections = repetition.corrections if corrections is None else corrections
    out, stage1 = (expand_path(path) if path else None for path in (out, stage1))
    origin = RunOrigin(start_time, repetition.plan)
    job = Job(data, repetition.settings, origin, out, overwrite, corrections, stage1)
    return run_job(job, complete_run)
