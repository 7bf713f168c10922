"""Training, and the trained model's predictions for the test split."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from coteach import distributed
from coteach.cache import compute_digest
from coteach.config.runtime import Runtime
from coteach.config.settings import DISTILL, Settings
from coteach.data.class_weights import parse_class_weights
from coteach.data.dataset import Dataset
from coteach.data.images import Preprocessing, ValueRanges
from coteach.data.sources import Source, unpack_embedded
from coteach.errors import UnreadableImageError
from coteach.inference.engines import run_inference
from coteach.methods import get_method
from coteach.models.hardware import choose_inference_precision, translate_memory_errors
from coteach.models.torch_engine import TorchEngine
from coteach.parallel import import_in_background
from coteach.pipeline.analyse import Analysis
from coteach.pipeline.audit import log_first_estimate
from coteach.pipeline.embed import Embedding
from coteach.pipeline.evaluate import Evaluation, score_predictions, summarise_accuracy
from coteach.pipeline.student import UnlabelledImages, add_teacher_targets
from coteach.progress import logger
from coteach.storage import identity
from coteach.storage.record import AccuracySummary
from coteach.training.deadline import fit_epoch_count
from coteach.training.fit import FitResult, Labels, fit_networks
from coteach.training.modes import FineTuneMode, FrozenMode
from coteach.training.store import Store


@dataclass(frozen=True)
class TrainedModel:
    fit: FitResult
    backbone: str
    preprocessing: Preprocessing
    precision: str
    unreadable: dict[Source, str]  # found only while fine-tuning
    scored_split: str  # test, or else val
    predicted: np.ndarray  # for that split; −1 for an unreadable image

    def score_split(self, dataset: Dataset, is_leak: np.ndarray) -> Evaluation | None:
        labels = dataset.splits[self.scored_split].labels
        if not ((labels >= 0) & (self.predicted >= 0)).any():
            return None
        return score_predictions(dataset, self.scored_split, self.predicted, is_leak)

    def score_without_leaks(self, dataset: Dataset, is_leak: np.ndarray) -> AccuracySummary | None:
        labels = np.where(is_leak, -1, dataset.splits[self.scored_split].labels)
        return summarise_accuracy(labels, self.predicted, [*dataset.classes, *dataset.unseen])


class _Images(NamedTuple):
    """All that fine-tuning needs of a data set."""

    inputs: list[Source]  # the training split, any unlabelled images, then the val split
    scored_split: str
    scored: list[Source]
    value_ranges: ValueRanges


def needs_audit(settings: Settings) -> bool:
    return settings.audit or get_method(settings.method).needs_audit(settings)


def needs_features(settings: Settings) -> bool:
    return needs_audit(settings) or settings.mode == "frozen"


def create_store(
    directory: Path, analysis: Analysis, settings: Settings, extra: UnlabelledImages | None = None
) -> Store:
    features = analysis.features.features if analysis.features else None
    run_identity = identity.build_identity(
        settings, identity.compute_data_digest(analysis.dataset, features)
    )
    if extra:
        run_identity["unlabelled"] = compute_digest(b"".join(extra.digests)).hex()
    method = get_method(settings.method)
    stage1 = identity.build_stage1_identity(run_identity, method.regulariser, method.stage1_targets)
    return Store(directory, run_identity, stage1)


@translate_memory_errors()
def fit_model(
    analysis: Analysis,
    settings: Settings,
    runtime: Runtime,
    store: Store,
    extra: UnlabelledImages | None = None,
    start_time: float | None = None,
) -> TrainedModel:
    """`extra` is for a student, whose time limit counts from `start_time`."""
    start_time = start_time or time.monotonic()
    dataset, train, embedding = analysis.dataset, analysis.dataset.train, analysis.embedding
    with import_in_background("torch._dynamo"):  # The optimisers import it next.
        auditor = analysis.auditor if needs_audit(settings) else None
    if auditor and not (analysis.plan and analysis.plan.cascade):  # Its planning printed one.
        log_first_estimate(auditor)
    groups = train.get_group_ids()
    if embedding:
        groups = auditor.groups_ if auditor else embedding.index.find_groups(train.labels, groups)
    labels = Labels(
        class_count=len(dataset.classes),
        training=analysis.training_labels,
        validation=dataset.splits["val"].labels,
        groups=groups,
        trusted=train.trusted,
        auditor=auditor,
        clean=analysis.prepared.clean_labels,
        class_weights=parse_class_weights(settings.class_weight, dataset),
        sample_weights=train.weights,
    )
    logger.info(f"Training with the method {settings.method}.")
    if settings.mode == "frozen":
        assert embedding is not None
        return _fit_heads(dataset, embedding, labels, settings, store)
    if auditor and len(labels.validation):
        labels = replace(labels, validation_posterior=analysis.get_posterior("val"))
    if settings.method == DISTILL:
        assert embedding is not None
        labels = add_teacher_targets(labels, embedding, extra)
    split = _select_scored_split(dataset)
    images = _Images(
        dataset.train.sources + (extra.sources if extra else []) + dataset.splits["val"].sources,
        split,
        dataset.splits[split].sources,
        analysis.prepared.value_ranges,
    )
    return distributed.call_on_all_ranks(
        _fit_whole_networks, images, labels, settings, runtime, store, start_time
    )


def _fit_heads(
    dataset: Dataset, embedding: Embedding, labels: Labels, settings: Settings, store: Store
) -> TrainedModel:
    features, scaling = embedding.index.scaled, embedding.index.scaling
    if len(labels.validation):
        features = scaling.view_scaled(embedding.features["train"], embedding.features["val"])
    result = fit_networks(
        FrozenMode(features, scaling, settings.precision), labels, settings, store
    )
    split, backbone = _select_scored_split(dataset), embedding.extractor.backbone
    samples, scored_features = dataset.splits[split], embedding.features[split]
    if not embedding.extractor.runs_graph:  # The reported accuracy is that of `model.onnx`.
        extractor = embedding.extractor.switch_to_graph()
        scored_features = extractor.extract_features(samples.sources, samples.rows.digests).values
    with torch.inference_mode():
        predicted = result.model(torch.from_numpy(scored_features).float()).argmax(1).numpy()
    return TrainedModel(
        result, backbone.name, backbone.preprocessing, backbone.precision, {}, split, predicted
    )


@translate_memory_errors()  # on the other ranks too
def _fit_whole_networks(
    images: _Images,
    labels: Labels,
    settings: Settings,
    runtime: Runtime,
    store: Store,
    start_time: float,
) -> TrainedModel:
    sources, split = images.inputs, images.scored_split
    with tempfile.TemporaryDirectory(prefix="coteach-") as directory:
        unpacked = unpack_embedded(sources, Path(directory, "images"))
        mode = FineTuneMode(unpacked, settings, runtime, images.value_ranges)
        if settings.time_limit:
            epochs = fit_epoch_count(mode, settings, store, len(images.scored), start_time)
            settings = replace(settings, epochs=epochs)
        result = fit_networks(mode, labels, settings, store)
    engine = TorchEngine(result.model, mode.device, choose_inference_precision(mode.device))
    predicted, unreadable = _predict_on_ranks(engine, mode.preprocessing, images.scored)
    result.model.cpu()
    unreadable |= {sources[row]: reason for row, reason in result.unreadable.items()}
    return TrainedModel(
        result, mode.backbone, mode.preprocessing, mode.precision, unreadable, split, predicted
    )


def _select_scored_split(dataset: Dataset) -> str:
    return "test" if (dataset.splits["test"].labels >= 0).any() else "val"


def _predict_on_ranks(
    engine: TorchEngine, preprocessing: Preprocessing, sources: Sequence[Source]
) -> tuple[np.ndarray, dict[Source, str]]:
    """Each image's class, or −1 and a reason. Each rank predicts its own share."""
    ordered = sorted(range(len(sources)), key=sources.__getitem__)  # as Parquet needs
    rows = distributed.select_share(ordered)
    outcomes = run_inference(engine, preprocessing, [sources[row] for row in rows], "Testing")
    local_results = {
        row: str(outcome) if isinstance(outcome, UnreadableImageError) else int(outcome.argmax())
        for row, outcome in zip(rows, outcomes, strict=True)
    }
    predicted, unreadable = np.full(len(sources), -1), {}
    for results in distributed.gather_objects(local_results):
        for row, result in results.items():
            if isinstance(result, str):
                unreadable[sources[row]] = result
            else:
                predicted[row] = result
    return predicted, unreadable
