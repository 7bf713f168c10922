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
from coteach.data.tag_matrix import encode_tags
from coteach.errors import UnreadableImageError
from coteach.inference.engines import run_inference
from coteach.methods import get_method
from coteach.models.hardware import choose_inference_precision, translate_memory_errors
from coteach.models.torch_engine import TorchEngine
from coteach.parallel import import_in_background
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.audit import log_first_estimate
from coteach.pipeline.embed import Embedding
from coteach.pipeline.evaluate import Evaluation
from coteach.pipeline.student import UnlabelledImages, add_teacher_targets
from coteach.pipeline.tag_analysis import TagAnalysis
from coteach.pipeline.targets import ClassTarget, TagTarget, get_target
from coteach.progress import logger
from coteach.storage import identity
from coteach.storage.record import AccuracySummary, ClassAccuracy
from coteach.training.deadline import fit_epoch_count
from coteach.training.fit import FitResult, Labels
from coteach.training.modes import FineTuneMode, FrozenMode
from coteach.training.store import Store
from coteach.training.tags import TagLabels


@dataclass(frozen=True)
class TrainedModel:
    fit: FitResult
    backbone: str
    preprocessing: Preprocessing
    precision: str
    unreadable: dict[Source, str]  # found only while fine-tuning
    scored_split: str  # test, or else val
    predicted: np.ndarray  # for that split; −1 for an unreadable image

    @property
    def target(self) -> ClassTarget | TagTarget:
        return get_target(self.fit.spec)

    def score_split(self, dataset: Dataset, is_leak: np.ndarray) -> Evaluation | None:
        if not self.target.judge(dataset, self.scored_split, self.predicted).is_scored.any():
            return None
        return self.target.score(dataset, self.scored_split, self.predicted, is_leak)

    def score_without_leaks(self, dataset: Dataset, is_leak: np.ndarray) -> AccuracySummary | None:
        predicted = self.predicted.copy()
        predicted[is_leak] = -1
        if not (score := replace(self, predicted=predicted).score_split(dataset, is_leak)):
            return None
        per_class = {
            n: ClassAccuracy(c["count"], c["accuracy"]) for n, c in score["per_class"].items()
        }
        return AccuracySummary(
            score["count"], score["accuracy"], score["balanced_accuracy"], per_class
        )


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
    dataset, embedding = analysis.dataset, analysis.embedding
    with import_in_background("torch._dynamo"):  # The optimisers import it next.
        labels = (
            _collect_tags(analysis)
            if isinstance(analysis, TagAnalysis)
            else _collect_labels(analysis, settings)
        )
    logger.info(f"Training with the method {settings.method}.")
    if settings.mode == "frozen":
        assert embedding is not None
        return _fit_heads(dataset, embedding, labels, settings, store)
    if settings.method == DISTILL:
        assert embedding is not None
        labels = add_teacher_targets(labels, embedding, extra)  # type: ignore[type-var]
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


def _collect_labels(analysis: Analysis, settings: Settings) -> Labels:
    dataset, train, embedding = analysis.dataset, analysis.dataset.train, analysis.embedding
    auditor = analysis.auditor if needs_audit(settings) else None
    if auditor and not (analysis.plan and analysis.plan.cascade):  # Its planning printed one.
        log_first_estimate(auditor)
    groups, validation = train.get_group_ids(), dataset.splits["val"].labels
    if embedding:
        groups = auditor.groups_ if auditor else embedding.index.find_groups(train.labels, groups)
    is_calibrated_on_val = auditor and settings.finetune and len(validation)
    return Labels(
        class_count=len(dataset.classes),
        training=analysis.training_labels,
        validation=validation,
        groups=groups,
        trusted=train.trusted,
        auditor=auditor,
        clean=analysis.prepared.clean_labels,
        class_weights=parse_class_weights(settings.class_weight, dataset),
        sample_weights=train.weights,
        validation_posterior=analysis.get_posterior("val") if is_calibrated_on_val else None,
    )


def _collect_tags(analysis: TagAnalysis) -> TagLabels:
    auditor, dataset = analysis.tag_auditor, analysis.dataset
    given, is_trusted = encode_tags(dataset, "train")
    return TagLabels(
        given,
        is_trusted,
        auditor.groups_,
        auditor.posterior_,
        dataset.train.weights,
        auditor=auditor,
    )


def _fit_heads(
    dataset: Dataset,
    embedding: Embedding,
    labels: Labels | TagLabels,
    settings: Settings,
    store: Store,
) -> TrainedModel:
    features, scaling = embedding.index.scaled, embedding.index.scaling
    if len(dataset.splits["val"]):
        features = scaling.view_scaled(embedding.features["train"], embedding.features["val"])
    result = labels.fit_networks(FrozenMode(features, scaling, settings.precision), settings, store)
    split, backbone = _select_scored_split(dataset), embedding.extractor.backbone
    samples, scored_features = dataset.splits[split], embedding.features[split]
    if not embedding.extractor.runs_graph:  # The reported accuracy is that of `model.onnx`.
        extractor = embedding.extractor.switch_to_graph()
        scored_features = extractor.extract_features(samples.sources, samples.rows.digests).values
    with torch.inference_mode():
        outputs = result.model(torch.from_numpy(scored_features).float()).numpy()
    predicted = get_target(result.spec).reduce_outputs(outputs)
    return TrainedModel(
        result, backbone.name, backbone.preprocessing, backbone.precision, {}, split, predicted
    )


@translate_memory_errors()  # on the other ranks too
def _fit_whole_networks(
    images: _Images,
    labels: Labels | TagLabels,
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
        result = labels.fit_networks(mode, settings, store)
    engine = TorchEngine(result.model, mode.device, choose_inference_precision(mode.device))
    predicted, unreadable = _predict_on_ranks(
        engine, mode.preprocessing, images.scored, get_target(result.spec)
    )
    result.model.cpu()
    unreadable |= {sources[row]: reason for row, reason in result.unreadable.items()}
    return TrainedModel(
        result, mode.backbone, mode.preprocessing, mode.precision, unreadable, split, predicted
    )


def _select_scored_split(dataset: Dataset) -> str:
    return "test" if (dataset.splits["test"].labels >= 0).any() else "val"


def _predict_on_ranks(
    engine: TorchEngine,
    preprocessing: Preprocessing,
    sources: Sequence[Source],
    target: ClassTarget | TagTarget,
) -> tuple[np.ndarray, dict[Source, str]]:
    """Each image's prediction, or −1 and a reason. Each rank predicts its own share."""
    ordered = sorted(range(len(sources)), key=sources.__getitem__)  # as Parquet needs
    rows = distributed.select_share(ordered)
    outcomes = run_inference(engine, preprocessing, [sources[row] for row in rows], "Testing")
    local_results = {
        row: str(outcome)
        if isinstance(outcome, UnreadableImageError)
        else target.reduce_outputs(outcome)
        for row, outcome in zip(rows, outcomes, strict=True)
    }
    predicted, unreadable = target.allocate_predictions(len(sources)), {}
    for results in distributed.gather_objects(local_results):
        for row, result in results.items():
            if isinstance(result, str):
                unreadable[sources[row]] = result
            else:
                predicted[row] = result
    return predicted, unreadable
