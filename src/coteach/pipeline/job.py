"""A training run, stage by stage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from coteach import distributed, progress
from coteach.config.runtime import resolve_runtime
from coteach.config.settings import Settings
from coteach.data.listing import ReadOptions
from coteach.pipeline.analyse import analyse_images
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.corrections import Corrections
from coteach.pipeline.planning.draft import resolve_fine_tuned_weights
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.prepare import prepare_data
from coteach.pipeline.read import Data, read_data, read_unlabelled
from coteach.progress import logger
from coteach.storage.migrations.checkpoints import migrate_inputs


@dataclass(frozen=True)
class Job:
    data: Data
    settings: Settings
    origin: RunOrigin
    out: Path | None
    overwrite: bool
    corrections: Corrections | None
    stage1: Path | None = None
    teacher: Predictor | None = None
    unlabelled: Data | None = None  # for `teacher` to label


def run_job[Result](job: Job, complete_run: Callable[[Path], Result]) -> Result:
    """`complete_run` takes the published directory, on rank 0. Every rank returns its result."""

    @progress.open_bar()
    def run_stages() -> Result:
        return complete_run(_run_stages(job))

    return distributed.run_coordinator(run_stages, job.settings.device)


def _run_stages(job: Job) -> Path:
    settings, start_time = job.settings, job.origin.start_time
    options = ReadOptions.from_settings(settings, distributed.map_on_ranks)
    listing = distributed.call_on_all_ranks(read_data, job.data, options)
    prepared = prepare_data(listing, settings, job.corrections, job.out)
    pool = None if job.unlabelled is None else read_unlabelled(job.unlabelled, listing, options)
    # These import torch, which invalid input should not wait for.
    from coteach.methods.tags import get_tag_method
    from coteach.pipeline.convert import prepare_template
    from coteach.pipeline.fit import create_store, fit_model, needs_features
    from coteach.pipeline.model_results import collect_model_results
    from coteach.pipeline.save import publish_model, write_model
    from coteach.pipeline.teacher import Teacher
    from coteach.pipeline.workspace import open_workspace

    if listing.is_multi_label:
        get_tag_method(settings.method)  # Another method fails before any feature is computed.
    runtime = resolve_runtime(settings.device, settings.precision)
    default = Path(f"{job.teacher.directory.resolve()}-student") if job.teacher else None
    with open_workspace(
        prepared.listing, settings, job.out, job.stage1, job.overwrite, default
    ) as workspace:
        directory = workspace.directory
        dataset, feature_settings = migrate_inputs(
            workspace.format_version,
            prepared.dataset,
            settings,
            prepared.get_decided_listing,
            prepared.unreadable,
        )
        logger.info(f"Reading {dataset.used:,} images in {len(dataset.outputs):,} classes.")
        resolve_fine_tuned_weights(settings)
        template = prepare_template(settings)
        analysis = Analysis(replace(prepared, dataset=dataset), settings.seed)
        if needs_features(settings) or listing.is_multi_label:
            analysis = analyse_images(
                analysis.prepared, feature_settings, runtime, None, job.origin
            )
        analysis = analysis.reseed(settings)
        teacher = job.teacher and Teacher(job.teacher, analysis, runtime.device)
        extra = teacher.label_images(pool) if teacher and pool else None
        store = workspace.attach_store(create_store(directory, analysis, settings, extra))
        trained = fit_model(analysis, settings, runtime, store, extra, start_time)
        progress.start_step("Writing the results")
        results = collect_model_results(directory, analysis, settings, trained)
        graph_path = write_model(directory, results, settings, trained, template)
        extra_count = len(extra.sources) if extra else 0
        comparison = teacher.compare_student(trained, graph_path, extra_count) if teacher else None
        publish_model(directory, results, trained, comparison, start_time)
    return directory
