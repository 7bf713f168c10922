"""`coteach.audit`: the findings of a run, with no model. It imports torch only to convert a
backbone, or to use a GPU."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from coteach import progress
from coteach.api.run import Run, complete_run
from coteach.config.keywords import SettingKeywords
from coteach.config.loading import load_settings
from coteach.config.runtime import resolve_runtime
from coteach.data.listing import ReadOptions
from coteach.decisions.log import find_log_path
from coteach.errors import CoteachError, UsageError, format_parameter
from coteach.files import expand_path
from coteach.pipeline.analyse import analyse_arrays, analyse_images
from coteach.pipeline.corrections import Corrections
from coteach.pipeline.given_arrays import read_array
from coteach.pipeline.given_data import measure_given_data
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.publish import publish_run
from coteach.pipeline.read import Data, read_data
from coteach.pipeline.reference import ReferenceRun
from coteach.pipeline.repeat import resolve_repetition
from coteach.pipeline.results import collect_audit_results
from coteach.storage.directory import check_outside_data, get_default_directory, lock_run_directory
from coteach.storage.identity import build_identity


@progress.open_bar()
def audit(
    data: Data | Any,
    out: str | Path | None = None,
    *,
    reference_run: str | Path | Run | None = None,
    features: Any = None,
    probabilities: Any = None,
    config: str | Path | None = None,
    corrections: Corrections | None = None,
    overwrite: bool = False,
    **overrides: Unpack[SettingKeywords],
) -> Run:
    """Find the wrong labels in every split of `data`, and write a run directory with no model.

    Args:
        data: As for `train`. With `features` or `probabilities` it may be the labels alone.
        out: The run directory; by default the next free one of runs/NAME, runs/NAME-2…
        reference_run: An earlier run or audit, by which to judge `data` as a new batch.
        features: Your own embeddings, a row for each row of `data`: an array, `.npy` or Parquet.
        probabilities: Your own out-of-sample class probabilities, likewise.
        config: A TOML file of settings, or the `run.json` of a run whose settings to repeat.
        corrections: Reviewed labels: a dict, or a table or frame with `image` and `label`.
        overwrite: Replace a finished run in `out`, keeping its corrections.
        **overrides: The fields of `coteach.Settings` that concern reading and features.

    Returns:
        The finished run, which has findings and no model.

    Raises:
        CoteachError: If the data, an array or a setting is invalid, or if `out` is in use.
    """
    start_time = time.monotonic()
    settings, out = load_settings(None, config, **overrides), expand_path(out) if out else None
    if not settings.audit or settings.noise or settings.finetune:
        raise UsageError("audit, noise and finetune are settings of train, not of audit")
    sources = {"features": features, "probabilities": probabilities}
    given = {
        name: read_array(source, name) for name, source in sources.items() if source is not None
    }
    repetition = resolve_repetition(data, config, settings, overrides)
    settings, reference_run = repetition.settings, reference_run or repetition.reference_run
    corrections = repetition.corrections if corrections is None else corrections
    if repetition.record and not repetition.record.architecture and not given:
        raise UsageError(
            f"that run was audited on your own arrays; pass {format_parameter('features')} or "
            f"{format_parameter('probabilities')} again"
        )
    if settings.time_limit and (given or reference_run):
        raise UsageError(
            f"{format_parameter('time_limit')} is a budget for new features, so it cannot be "
            "combined with your own arrays or a reference run"
        )
    if settings.classes and reference_run:
        raise UsageError(f"a reference run has its own classes; omit {format_parameter('classes')}")
    options = replace(ReadOptions.from_settings(settings), need_images=not given)
    reference = None
    if reference_run is not None:
        path = (
            reference_run.directory
            if isinstance(reference_run, Run)
            else expand_path(reference_run)
        )
        if out and out.resolve() == path.resolve():
            raise CoteachError(f"{format_parameter('out')} would replace the reference run")
        reference = ReferenceRun.load(path)
        options = options.inherit(
            reference.record.data.columns,
            reference.record.settings,
            reference.record.data.case_sensitive,
        )
    listing = read_data(data, options)
    if not listing.has_images:
        listing = next(iter(given.values())).identify_rows(listing, find_log_path().parent)
    check_outside_data(listing.path, out)
    prepared = prepare_data(
        listing, settings, corrections, out, reference.record if reference else None
    )
    identity = build_identity(settings, str(listing.path)) | {"command": "audit"}
    with lock_run_directory(
        out, get_default_directory(listing.path), identity, overwrite
    ) as directory:
        if given:
            analysis = analyse_arrays(prepared, settings, given, reference)
        else:
            runtime = resolve_runtime(settings.device, settings.precision)
            origin = RunOrigin(start_time, repetition.plan)
            analysis = analyse_images(prepared, settings, runtime, reference, origin)
        results = collect_audit_results(directory, analysis, settings)
        progress.start_step("Writing the results")
        publish_run(directory, measure_given_data(results, settings, given))
    return complete_run(directory)
