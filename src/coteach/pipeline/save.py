"""Stage 5: a trained model and its findings, published as a run directory."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from msgspec import structs

from coteach import distributed
from coteach.auditing.auditor import LabelAuditor
from coteach.config.plan import apply_plan
from coteach.config.settings import NO_CASCADE, Settings
from coteach.data.dataset import build_dataset
from coteach.files import hash_file, write_file
from coteach.pipeline.convert import write_graph
from coteach.pipeline.diagnose import diagnose_data
from coteach.pipeline.duplicates import find_duplicates
from coteach.pipeline.embed import Embedding
from coteach.pipeline.evaluate import Evaluation
from coteach.pipeline.fit import TrainedModel
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.publish import build_record, publish_run
from coteach.pipeline.scoring import score_splits
from coteach.pipeline.workspace import Workspace
from coteach.storage import schema
from coteach.storage.record import AccuracySummary, Leaks, Metrics, Record
from coteach.training.checkpoints import copy_to_cpu


@dataclass(frozen=True)
class RunResults:
    settings: Settings
    prepared: PreparedData
    embedding: Embedding | None
    auditor: LabelAuditor | None
    trained: TrainedModel
    template: bytes | None
    start_time: float


def save_run(workspace: Workspace, results: RunResults) -> None:
    distributed.run_on_rank_zero(lambda: _write_run(workspace, results))


def _write_run(workspace: Workspace, results: RunResults) -> None:
    directory, prepared, trained = workspace.directory, results.prepared, results.trained
    staging, dataset, embedding = directory / schema.RESULTS, prepared.dataset, results.embedding
    settings, auditor = results.settings, results.auditor
    weights = copy_to_cpu(trained.fit.model.state_dict())
    write_file(staging / schema.WEIGHTS, safetensors.torch.save(weights))
    if embedding:
        embedding.save_extractor(staging)
    outliers = (
        auditor.get_outlier_model()
        if auditor and settings.audit and not settings.finetune
        else None
    )
    write_graph(
        staging / schema.GRAPH, trained, dataset.classes, embedding, results.template, outliers
    )
    duplicates, diagnosis = find_duplicates(dataset, embedding), None
    is_leak = duplicates.get_leak_mask(dataset, trained.scored_split)
    score = trained.score_split(dataset, is_leak)
    score_without_leaks = trained.score_without_leaks(dataset, is_leak)
    source = embedding.describe_source() if embedding else None
    if settings.audit and embedding and auditor:
        by_split = score_splits(dataset, auditor, embedding, {}, is_fitted=True)
        diagnosis = diagnose_data(dataset, auditor, by_split, duplicates, source)
        auditor.rename_classes(dataset.classes).save(staging / schema.AUDITOR)
    if trained.unreadable:
        readable = build_dataset(dataset.listing, prepared.unreadable | trained.unreadable)
        dataset = replace(dataset, splits=readable.splits, skipped=readable.skipped)
    record = build_record(prepared, dataset, settings, trained.preprocessing, diagnosis, source)
    record = _add_model(record, staging, score, score_without_leaks, results)
    if auditor and outliers:
        record = structs.replace(record, outlier_threshold=auditor.config.outlier_threshold)
    publish_run(directory, record, prepared, dataset, duplicates, diagnosis, trained.fit.history)


def _add_model(
    record: Record,
    staging: Path,
    score: Evaluation | None,
    score_without_leaks: AccuracySummary | None,
    results: RunResults,
) -> Record:
    trained, fit, architecture = results.trained, results.trained.fit, results.trained.backbone
    if fit.spec.mode == "finetune":
        from coteach.models.backbones import get_architecture

        architecture = get_architecture(trained.backbone)
    test = score if trained.scored_split == "test" else None
    metrics = Metrics(
        validation_accuracy=fit.score.accuracy,
        validated_on=fit.validated_on,
        accuracy_by_k=[round(accuracy, 5) for accuracy in fit.score.by_k],
        test_accuracy=test["accuracy"] if test else None,
        leaks=Leaks(
            score["leaks"], score["count"] - score["leaks"], score["accuracy_without_leaks"]
        )
        if score and score["leaks"]
        else None,
        reviewed_test_count=test["reviewed"] if test else 0,
        given_test_accuracy=test["accuracy_on_given_labels"] if test else None,
        score=score_without_leaks,
        features_computed=results.embedding.computed_count if results.embedding else 0,
        seconds=round(time.monotonic() - results.start_time, 1),
    )
    return structs.replace(
        record,
        architecture=architecture,
        k_star=fit.model.k_star,
        model=fit.spec,
        settings=_resolve_settings(results.settings, trained, record),
        metrics=metrics,
        graph_sha256=hash_file(staging / schema.GRAPH),
        graph_data_sha256=hash_file(staging / schema.GRAPH_DATA),
    )


def _resolve_settings(settings: Settings, trained: TrainedModel, record: Record) -> dict[str, Any]:
    """Settings that reproduce this run, with nothing left to derive."""
    resolved = replace(
        apply_plan(settings.resolve_paths(), trained.fit.plan),
        readouts=",".join(record.readouts),
        adapt=record.is_adapted,
        cascade=record.cascade or NO_CASCADE,
        backbone=trained.backbone,
        image_size=trained.preprocessing.size,
    )
    return asdict(resolved) | {"precision": trained.precision}
