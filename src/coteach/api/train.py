"""`coteach.train`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from coteach import distributed, progress
from coteach.api.run import Run, complete_run
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.config.runtime import resolve_runtime
from coteach.config.settings import Settings
from coteach.data.listing import ReadOptions
from coteach.files import expand_path
from coteach.pipeline.analyse import Analysis, analyse_images
from coteach.pipeline.corrections import Corrections
from coteach.pipeline.planning.draft import resolve_fine_tuned_weights
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.read import Data, read_data
from coteach.pipeline.repeat import resolve_repetition
from coteach.progress import logger
from coteach.storage.migrations.checkpoints import migrate_inputs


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
    settings, origin = repetition.settings, RunOrigin(start_time, repetition.plan)
    corrections = repetition.corrections if corrections is None else corrections
    out, stage1 = (expand_path(path) if path else None for path in (out, stage1))

    @progress.open_bar()
    def run_stages() -> Run:
        options = ReadOptions.from_settings(settings, distributed.map_on_ranks)
        listing = distributed.call_on_all_ranks(read_data, data, options)
        prepared = prepare_data(listing, settings, corrections, out)
        # These import torch, which invalid input should not wait for.
        from coteach.pipeline.convert import prepare_template
        from coteach.pipeline.fit import create_store, fit_model, needs_features
        from coteach.pipeline.model_results import collect_model_results
        from coteach.pipeline.save import save_run
        from coteach.pipeline.workspace import open_workspace

        runtime = resolve_runtime(settings.device, settings.precision)
        with open_workspace(prepared.listing, settings, out, stage1, overwrite) as workspace:
            dataset, feature_settings = migrate_inputs(
                workspace.format_version,
                prepared.dataset,
                settings,
                prepared.get_decided_listing,
                prepared.unreadable,
            )
            logger.info(f"Reading {dataset.used:,} images in {len(dataset.classes):,} classes.")
            resolve_fine_tuned_weights(settings)
            template = prepare_template(settings)
            analysis = Analysis(replace(prepared, dataset=dataset), settings.seed)
            if needs_features(settings):
                analysis = analyse_images(
                    analysis.prepared, feature_settings, runtime, origin=origin
                )
            analysis = analysis.reseed(settings)
            store = workspace.attach_store(create_store(workspace.directory, analysis, settings))
            trained = fit_model(analysis, settings, runtime, store)
            progress.start_step("Writing the results")
            results = collect_model_results(workspace.directory, analysis, settings, trained)
            save_run(workspace.directory, results, trained, template, start_time)
        return complete_run(workspace.directory)

    return distributed.run_coordinator(run_stages, settings.device)
