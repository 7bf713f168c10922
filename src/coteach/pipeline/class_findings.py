"""The parts of the findings that are particular to one class for each image."""

import numpy as np
from msgspec import structs

from coteach.auditing.auditor import LabelAuditor
from coteach.data.dataset import Dataset
from coteach.pipeline.diagnose import Columns
from coteach.pipeline.evaluate import summarise_accuracy
from coteach.pipeline.scoring import SplitScores
from coteach.pipeline.seeding import count_seeds
from coteach.storage.record import MIN_RELIABILITY, AnnotatorRecord, AuditSummary, ClassFaultRecord

TARGET_CLASS_COUNT = 5  # of each row's posterior, for `Run.to_dataset`


def build_class_columns(
    dataset: Dataset, split: str, judged: SplitScores, auditor: LabelAuditor
) -> Columns:
    samples, (rows, scores, *_) = dataset.splits[split], judged
    is_outlier = scores.outlier_score > auditor.config.outlier_threshold
    if count_seeds(auditor, dataset):
        is_outlier[:] = False  # Seeds are so typical that ordinary images would seem foreign.
    is_ambiguous = np.append(auditor.class_reliability_ <= MIN_RELIABILITY, False)  # for label −1
    target_count = min(TARGET_CLASS_COUNT, len(dataset.classes))
    targets = np.argpartition(-scores.posterior, target_count - 1, axis=1)[:, :target_count]
    return {
        "outlier": is_outlier,
        "p_suggested": scores.posterior[np.arange(len(rows)), scores.suggested],
        "ambiguous": is_ambiguous[samples.labels[rows]] & ~samples.trusted[rows],
        "target_classes": targets.astype(np.int32),
        "target_probabilities": np.take_along_axis(scores.posterior, targets, 1).astype(np.float32),
    }


def describe_classes(
    summary: AuditSummary, auditor: LabelAuditor, dataset: Dataset
) -> AuditSummary:
    if summary.reference_run:
        return structs.replace(summary, informed=auditor.informed_)
    classes = dataset.classes
    faults = [
        ClassFaultRecord(kind, classes[label], classes[other], count)
        for kind, label, other, count in auditor.class_faults_
    ]
    annotators = [
        AnnotatorRecord(
            name,
            count,
            accuracy.estimate,
            accuracy[1:],
            [(classes[a], classes[b], n) for a, b, n in confusions],
        )
        for name, count, accuracy, confusions in auditor.annotators_
    ]
    return structs.replace(
        summary,
        noise_rate=auditor.noise_rate_,
        held_out_accuracy=auditor.held_out_accuracy_,
        informed=auditor.informed_,
        is_instance_dependent=auditor.is_instance_dependent_ and bool(auditor.suspect_.any()),
        seeded=count_seeds(auditor, dataset),
        noise_interval=auditor.noise_interval_[1:],
        class_reliability=[round(float(value), 3) for value in auditor.class_reliability_],
        class_faults=faults,
        name_matches={classes[a]: classes[b] for a, b in auditor.name_matches_.items()},
        annotators=annotators,
        held_out_score=summarise_accuracy(
            dataset.train.labels, auditor.held_out_predicted_, classes
        ),
    )
