"""Writes a trained model's files, and publishes them with the run's results."""

import time
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from msgspec import structs

from coteach.files import hash_file, write_file
from coteach.pipeline.convert import write_graph
from coteach.pipeline.fit import TrainedModel
from coteach.pipeline.publish import publish_run
from coteach.pipeline.results import RunResults
from coteach.storage import schema
from coteach.training.checkpoints import copy_to_cpu


def save_run(
    directory: Path,
    results: RunResults,
    trained: TrainedModel,
    template: bytes | None,
    start_time: float,
) -> None:
    """Completes the record with the graph's digests, and the seconds since `start_time`."""
    staging, record = directory / schema.RESULTS, results.record
    weights = copy_to_cpu(trained.fit.model.state_dict())
    write_file(staging / schema.WEIGHTS, safetensors.torch.save(weights))
    has_score = record.outlier_threshold is not None
    outliers = results.analysis.auditor.get_outlier_model() if has_score else None
    embedding = results.analysis.embedding
    write_graph(staging / schema.GRAPH, trained, record.classes, embedding, template, outliers)
    assert record.metrics is not None
    record = structs.replace(
        record,
        metrics=structs.replace(record.metrics, seconds=round(time.monotonic() - start_time, 1)),
        graph_sha256=hash_file(staging / schema.GRAPH),
        graph_data_sha256=hash_file(staging / schema.GRAPH_DATA),
    )
    publish_run(directory, replace(results, record=record), trained.fit.history)
