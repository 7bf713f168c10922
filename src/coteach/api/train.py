"""`coteach.train`."""

import time
from pathlib import Path
from typing import Unpack

from coteach import distributed
from coteach.api.run import Run
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.config.settings import Settings
from coteach.data.listing import ReadOptions
from coteach.files import expand_path
from coteach.parallel import import_in_background
from coteach.pipeline.audit import audit_labels
from coteach.pipeline.decisions import Corrections
from coteach.pipeline.embed import embed_images
from coteach.pipeline.prepare import PreparedData, prepare_data
from coteach.pipeline.read import Data, read_data
from coteach.progress import logger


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
        config: A TOML file of settings.
        corrections: Reviewed labels: a dict, or a table or frame with `image` and `label`.
        stage1: An earlier run whose stage 1 to start from.
        overwrite: Replace a finished run in `out`, keeping its corrections.
        **overrides: Any field of `coteach.Settings`.
    """
    start_time = time.monotonic()
    settings = load_settings(recipe, config, settings, **overrides)
    out, stage1 = (expand_path(path) if path else None for path in (out, stage1))
    with distributed.join_process_group(settings.device):
        listing = read_data(data, ReadOptions.from_settings(settings, distributed.map_on_ranks))
        prepared = prepare_data(listing, settings, corrections, out)
        run = Run(_run_stages(prepared, settings, out, stage1, overwrite, start_time))
        distributed.run_on_rank_zero(run.update_report)  # An earlier spot check carries over.
        return run


def _run_stages(
    prepared: PreparedData,
    settings: Settings,
    out: Path | None,
    stage1: Path | None,
    overwrite: bool,
    start_time: float,
) -> Path:
    # These import torch, which invalid input should not wait for.
    from coteach.pipeline.convert import prepare_template
    from coteach.pipeline.fit import create_store, fit_model, needs_audit, needs_features
    from coteach.pipeline.save import RunResults, save_run
    from coteach.pipeline.workspace import open_workspace

    with open_workspace(prepared.listing, settings, out, stage1, overwrite) as workspace:
        if not workspace.has_sorted_rows:
            prepared = prepared.restore_row_order(settings)
        class_count = len(prepared.dataset.classes)
        logger.info(f"Reading {prepared.dataset.used:,} images in {class_count:,} classes.")
        template, embedding, auditor = prepare_template(settings), None, None
        if needs_features(settings):
            prepared, embedding = embed_images(prepared, workspace.adapt_settings(settings))
        prepared = prepared.inject_noise(settings)
        if embedding and needs_audit(settings):
            with import_in_background("torch._dynamo"):  # The optimisers import it next.
                auditor = audit_labels(prepared.dataset, embedding.index, settings.seed)
        store = create_store(workspace.directory, prepared.dataset, embedding, settings)
        trained = fit_model(prepared, embedding, auditor, settings, workspace.attach_store(store))
        results = RunResults(settings, prepared, embedding, auditor, trained, template, start_time)
        save_run(workspace, results)
    return workspace.directory
