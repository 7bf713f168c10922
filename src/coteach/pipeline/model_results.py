"""A trained model's scores and structure, as part of the run's results."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from coteach.auditing.outliers import OutlierModel
from coteach.config.plan import apply_plan
from coteach.config.settings import Settings
from coteach.features.plan import FeaturePlan
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.fit import TrainedModel
from coteach.pipeline.results import RunResults, collect_results
from coteach.storage.record import InputShape, Leaks, Metrics


def collect_model_results(
    directory: Path, analysis: Analysis, settings: Settings, trained: TrainedModel
) -> RunResults:
    results, architecture = (
        collect_results(directory, analysis, settings, trained.unreadable),
        trained.backbone,
    )
    if settings.finetune:
        from coteach.models.backbones import get_architecture  # It imports timm.

        architecture = get_architecture(trained.backbone)
    outliers = select_outlier_model(analysis, settings, trained)
    record = structs.replace(
        results.record,
        preprocessing=InputShape.from_preprocessing(trained.preprocessing),
        architecture=architecture,
        k_star=trained.fit.model.k_star,
        model=trained.fit.spec,
        settings=_resolve_settings(
            replace(settings, multi_label=results.record.is_multi_label), trained, analysis.plan
        ),
        metrics=_compute_metrics(analysis, trained),
        outlier_threshold=outliers.novelty_threshold if outliers else None,
    )
    if (diagnosis := results.diagnosis) and not record.is_multi_label:
        findings = diagnosis.findings.add_model_predictions(trained.scored_split, trained.predicted)
        diagnosis = replace(diagnosis, findings=findings)
    return replace(results, record=record, diagnosis=diagnosis)


def select_outlier_model(
    analysis: Analysis, settings: Settings, trained: TrainedModel
) -> OutlierModel | None:
    if settings.finetune:
        return trained.fit.novelty.outliers if trained.fit.novelty else None
    return analysis.get_outlier_model() if settings.audit else None


def _compute_metrics(analysis: Analysis, trained: TrainedModel) -> Metrics:
    dataset, fit = analysis.dataset, trained.fit
    is_leak = analysis.duplicates.get_leak_mask(dataset, trained.scored_split)
    score, leaks = trained.score_split(dataset, is_leak), None
    if score and (count := score["leaks"]):
        leaks = Leaks(count, score["count"] - count, score["accuracy_without_leaks"])
    test = score if trained.scored_split == "test" else None
    return Metrics(
        validation_accuracy=fit.score.accuracy,
        validated_on=fit.validated_on,
        accuracy_by_k=[round(accuracy, 5) for accuracy in fit.score.by_k],
        test_accuracy=test["accuracy"] if test else None,
        leaks=leaks,
        reviewed_test_count=test["reviewed"] if test else 0,
        given_test_accuracy=test["accuracy_on_given_labels"] if test else None,
        score=trained.score_without_leaks(dataset, is_leak),
        mean_average_precision=score["mean_average_precision"] if score else None,
        features_computed=analysis.embedding.computed_count if analysis.embedding else 0,
        seconds=0,  # Set when the run is saved.
    )


def _resolve_settings(
    settings: Settings, trained: TrainedModel, plan: FeaturePlan | None
) -> dict[str, Any]:
    """Settings that reproduce this run, with nothing left to derive."""
    planned = plan.get_settings() if plan else {}
    if plan and settings.finetune:
        planned |= {"audit_backbone": plan.backbone, "audit_image_size": plan.image_size}
    resolved = apply_plan(settings.resolve_paths(), trained.fit.plan)
    return (
        asdict(resolved)
        | planned
        | {
            "backbone": trained.backbone,
            "image_size": trained.preprocessing.size,
            "precision": trained.precision,
        }
    )
