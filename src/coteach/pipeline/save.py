"""Writes a trained model's files, and publishes them with the run's results."""

import time
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from msgspec import structs

from coteach.auditing.archive import write_archive
from coteach.config.settings import Settings
from coteach.files import hash_file, write_file
from coteach.pipeline.convert import write_graph
from coteach.pipeline.fit import TrainedModel
from coteach.pipeline.model_results import select_outlier_model
from coteach.pipeline.publish import publish_run
from coteach.pipeline.results import RunResults
from coteach.storage import schema
from coteach.storage.record import DistillationSummary
from coteach.training.checkpoints import copy_to_cpu


def write_model(
    directory: Path,
    results: RunResults,
    settings: Settings,
    trained: TrainedModel,
    template: bytes | None,
) -> Path:
    """Writes into the staging directory. Returns the path of the graph, which may not exist."""
    staging, analysis = directory / schema.RESULTS, results.analysis
    weights = copy_to_cpu(trained.fit.model.state_dict())
    write_file(staging / schema.WEIGHTS, safetensors.torch.save(weights))
    if trained.fit.novelty:
        write_archive(staging / schema.NOVELTY, trained.fit.novelty)
    outliers, path = select_outlier_model(analysis, settings, trained), staging / schema.GRAPH
    write_graph(path, trained, results.record.classes, analysis.embedding, template, outliers)
    return path


def publish_model(
    directory: Path,
    results: RunResults,
    trained: TrainedModel,
    distillation: DistillationSummary | None,
    start_time: float,
) -> None:
    """Completes the record with the graph's digests, and the seconds since `start_time`."""
    staging, record = directory / schema.RESULTS, results.record
    assert record.metrics is not None
    record = structs.replace(
        record,
        metrics=structs.replace(record.metrics, seconds=round(time.monotonic() - start_time, 1)),
        graph_sha256=hash_file(staging / schema.GRAPH),
        graph_data_sha256=hash_file(staging / schema.GRAPH_DATA),
        distillation=distillation,
    )
    publish_run(directory, replace(results, record=record), trained.fit.history)
