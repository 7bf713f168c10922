"""The report's first screen: which accuracy to show, the caveats, and the next steps."""

from pathlib import Path
from typing import NamedTuple

from coteach.auditing.spot_check import compute_wilson_interval
from coteach.report.summary import (
    NOISY_ACCURACY_CAVEAT,
    WEAK_AUDIT_ADVICE,
    count_findings,
    format_command,
    format_count,
    is_audit_weak,
)
from coteach.storage import schema
from coteach.storage.record import AccuracySummary, AuditSummary, Record

MAX_STEP_COUNT, SPOT_CHECK_SIZE = 3, 100


class Accuracy(NamedTuple):
    title: str
    value: float
    description: str  # follows `value`
    caveat: str
    score: AccuracySummary  # for the balanced accuracy and the accuracy by class
    score_source: str
    is_score_separate: bool = False  # whether `score` and `value` are of different predictions

    @property
    def interval(self) -> tuple[float, float] | None:
        count = self.score.count
        return (
            None
            if self.is_score_separate
            else compute_wilson_interval(self.value * count, count)[1:]
        )


class Step(NamedTuple):
    text: str
    command: str = ""
    anchor: str = ""  # the id of the section that has the details
    kind: str = ""  # a CSS class, by which a step is hidden once it is done


def select_accuracy(record: Record, audit: AuditSummary) -> Accuracy | None:
    """Return the most reliable accuracy on unseen images, never one on training images."""
    metrics = record.metrics
    if metrics and (score := metrics.score) and (split := metrics.scored_split):
        images = format_count(score.count, f"{split} image") + " without leaks" * bool(
            metrics.leaks
        )
        if split == "val":
            caveat = "These images also selected the model, so it may be optimistic."
        else:
            caveat = NOISY_ACCURACY_CAVEAT * bool(
                split in audit.splits and audit.splits[split].suspects
            )
        source = f"the model on {images}"
        if (precision := metrics.mean_average_precision) is not None:
            title = "Mean average precision"
            return Accuracy(title, precision, f"on {images}", caveat, score, source, True)
        return Accuracy("Model accuracy", score.accuracy, f"on {images}", caveat, score, source)
    if not (score := audit.held_out_score) or not audit.has_labels:
        return None
    predictor = "the reference run" if audit.reference_run else "a model that has not seen them"
    source = f"{predictor}, against the labels as given"
    if metrics and metrics.validated_on == "held-out labels":
        value, description = metrics.validation_accuracy, "on images kept out of training"
        return Accuracy(
            "Model accuracy",
            value,
            description,
            NOISY_ACCURACY_CAVEAT,
            score,
            source,
            is_score_separate=True,
        )
    description = f"of the labels are matched by {predictor}"
    caveat = NOISY_ACCURACY_CAVEAT * audit.informed
    return Accuracy("Accuracy", score.accuracy, description, caveat, score, source)


def list_warnings(record: Record, audit: AuditSummary) -> list[str]:
    """Return the caveats that affect the interpretation of the first screen's metrics."""
    warnings = []
    if audit.has_noise_estimate and is_audit_weak(audit):
        warnings.append("The check of the labels is weak: many suspects will be right labels.")
    if drifted := [name for name, split in audit.splits.items() if split.has_drifted]:
        subject = "new" if audit.reference_run else " and ".join(drifted)
        warnings.append(f"The {subject} images differ from the training ones.")
    if (metrics := record.metrics) and metrics.leaks and not metrics.leaks.other_count:
        warnings.append(f"Every {metrics.scored_split or 'val'} image is a leak from training.")
    if audit.reference_run and (unseen := record.data.unseen_classes):
        warnings.append(
            f"Classes that the reference run lacks, and so not judged: {len(unseen):,}."
        )
    return warnings


def list_next_steps(directory: Path, record: Record, audit: AuditSummary) -> list[Step]:
    """Return up to MAX_STEP_COUNT suggested steps, the most useful first."""
    steps, counts, has_images = [], count_findings(audit), record.data.has_images
    if not audit.informed:
        steps.append(
            Step(f"Try {WEAK_AUDIT_ADVICE if audit.features else 'more rows or other features'}.")
        )
    if same_count := sum(fault.kind == "same" for fault in audit.class_faults):
        pairs = format_count(same_count, "pair")
        steps.append(Step(f"Decide whether to merge {pairs} of classes.", anchor="class-faults"))
    if suspect_count := audit.total_suspect_count:
        subject = format_count(suspect_count, "suspect")
        subject += " in all splits" * (suspect_count > audit.suspects)
    elif counts["unlabelled"] and audit.informed:
        subject = format_count(counts["unlabelled"], "unlabelled image")
    else:
        subject = "the other findings" * any(counts.values())
    if subject and has_images:
        kind = "review-step" * bool(suspect_count)
        steps.append(Step(f"Review {subject}:", format_command("review", directory), kind=kind))
    elif subject:
        steps.append(Step(f"Review {subject}, listed in {schema.LABELS}."))
    elif audit.informed and not steps:
        steps.append(Step("No label needs review."))
    if has_images and audit.has_labels and not audit.tags:
        command = format_command("review", directory, f"--spot-check={SPOT_CHECK_SIZE}")
        steps.append(Step("Measure the true rates:", command, kind="spot-check-step"))
    if record.model and audit.informed and not subject:
        steps.append(Step("Use the model:", f"{format_command('predict', directory)} IMAGES"))
    return steps[:MAX_STEP_COUNT]
