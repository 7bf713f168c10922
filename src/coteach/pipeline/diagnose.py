"""The audit, outliers, duplicates and votes, joined into one row for each scored image."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.search import SearchIndex
from coteach.auditing.spot_check import compute_wilson_interval
from coteach.data.dataset import Dataset, Samples, Skipped
from coteach.errors import quote_name
from coteach.pipeline.duplicates import Duplicates, format_duplicates_csv
from coteach.pipeline.embed import FeatureSet
from coteach.pipeline.evaluate import summarise_accuracy
from coteach.pipeline.scoring import SplitScores
from coteach.pipeline.search_index import build_search_index, rank_unlabelled
from coteach.pipeline.seeding import count_seeds
from coteach.storage.findings import Findings
from coteach.storage.record import (
    MIN_RELIABILITY,
    AnnotatorRecord,
    AuditSummary,
    ClassFaultRecord,
    FeatureSource,
)

TARGET_CLASS_COUNT = 5  # of each row's posterior, for `Run.to_dataset`


@dataclass(frozen=True)
class Diagnosis:
    findings: Findings
    summary: AuditSummary
    duplicates_csv: str
    unjudged: list[Skipped]  # the readable images that `findings` lacks
    search_index: SearchIndex | None  # None without features


def diagnose_data(
    dataset: Dataset,
    auditor: LabelAuditor,
    by_split: dict[str, SplitScores],
    duplicates: Duplicates,
    features: FeatureSet | None,
    source: FeatureSource | None,
    reference_run: str | None = None,
) -> Diagnosis:
    """The summary's counts are of the training split; with a `reference_run`, of every split."""
    parts = [
        _build_columns(dataset, split, scores, duplicates, auditor)
        for split, scores in by_split.items()
    ]
    columns: dict[str, Any] = {
        name: np.concatenate([part[name] for part in parts]) for name in parts[0]
    }
    is_counted = (columns["split"] == "train") | bool(reference_run)

    def count_rows(flags: np.ndarray) -> int:
        return int((flags & is_counted).sum())

    leak_count = duplicates.count_leaks(dataset)
    summary = AuditSummary(
        noise_rate=auditor.noise_rate_,
        suspects=count_rows(columns["suspect"]),
        held_out_accuracy=auditor.held_out_accuracy_,
        outliers=count_rows(columns["outlier"]),
        unlabelled=count_rows(columns["label"] < 0),
        reviewed=int(columns["reviewed"].sum()),
        conflicting_duplicates=count_rows(columns["conflict"]),
        leaks=leak_count,
        is_instance_dependent=auditor.is_instance_dependent_
        and bool(auditor.suspect_.any())
        and not reference_run,
        split_votes=count_rows(columns["votes"] != ""),
        informed=auditor.informed_,
        splits={split: scores.summary for split, scores in by_split.items() if scores.summary},
        unfamiliar=count_rows(columns["unfamiliar"]),
        leaked_images=leak_count,
        reference_run=reference_run,
        features=source,
    )
    if reference_run:
        summary = _describe_batch(summary, columns, dataset.classes)
    else:
        summary = _describe_fit(summary, auditor, dataset)
    sources = [
        dataset.splits[s].sources[row] for s, scores in by_split.items() for row in scores.rows
    ]
    positions = dataset.divide_by_split(np.arange(dataset.used))
    indices = np.concatenate([positions[split][judged.rows] for split, judged in by_split.items()])
    index = build_search_index(features, indices) if features else None
    columns["priority"] = rank_unlabelled(index.vectors if index else None, columns)
    order = np.lexsort((-columns["priority"], -np.nan_to_num(columns["p_wrong"], nan=-1)))
    columns = {name: values[order] for name, values in columns.items()}
    for name in [name for name, values in columns.items() if values.ndim == 2]:
        columns[name] = pa.FixedSizeListArray.from_arrays(
            columns[name].ravel(), columns[name].shape[1]
        )
    findings = Findings.from_columns(columns, [sources[row] for row in order], dataset.classes)
    counts = {name: len(rows) for name, rows in findings.group_by_finding().items()}
    summary = structs.replace(summary, finding_counts=counts | {"leaks": summary.leaked_images})
    return Diagnosis(
        findings,
        summary,
        format_duplicates_csv(dataset, duplicates),
        _list_unjudged(dataset, by_split),
        index.reorder_rows(order) if index else None,
    )


def _list_unjudged(dataset: Dataset, by_split: dict[str, SplitScores]) -> list[Skipped]:
    unjudged, names = [], [*dataset.classes, *dataset.unseen]
    for split, samples in dataset.splits.items():
        judged = by_split[split].rows if split in by_split else np.empty(0, int)
        for row in np.setdiff1d(np.arange(len(samples)), judged):
            label = samples.labels[row]
            cause = (
                f"no training image has the class {quote_name(names[label])}"
                if label >= 0
                else "unlabelled"
            )
            unjudged.append(Skipped(samples.names[row], f"not judged: {cause}"))
    return unjudged


def _describe_fit(summary: AuditSummary, auditor: LabelAuditor, dataset: Dataset) -> AuditSummary:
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


def _describe_batch(
    summary: AuditSummary, columns: dict[str, Any], classes: list[str]
) -> AuditSummary:
    is_labelled = columns["label"] >= 0
    count = max(int(is_labelled.sum()), 1)
    rate, low, high = compute_wilson_interval(
        float(np.nansum(columns["p_wrong"], dtype=float)), count
    )
    score = summarise_accuracy(columns["label"], columns["predicted"], classes)
    return structs.replace(
        summary,
        noise_rate=rate,
        noise_interval=(low, high),
        held_out_accuracy=score.accuracy if score else 0.0,
        held_out_score=score,
    )


def _build_columns(
    dataset: Dataset, split: str, judged: SplitScores, duplicates: Duplicates, auditor: LabelAuditor
) -> dict[str, np.ndarray]:
    samples, (rows, scores, is_unfamiliar, _, embeddings) = dataset.splits[split], judged
    trusted, original = samples.trusted[rows], samples.original[rows]
    is_outlier = (scores.outlier_score > auditor.config.outlier_threshold) & ~trusted
    if count_seeds(
        auditor, dataset
    ):  # They are so typical that ordinary images would seem foreign.
        is_outlier[:] = False
    is_ambiguous = np.append(auditor.class_reliability_ <= MIN_RELIABILITY, False)  # for label −1
    target_count = min(TARGET_CLASS_COUNT, len(dataset.classes))
    targets = np.argpartition(-scores.posterior, target_count - 1, axis=1)[:, :target_count]
    set_ids, is_conflict, is_leak = (
        dataset.divide_by_split(part)[split][rows] for part in duplicates[:3]
    )
    return {
        "image": np.array(samples.names, object)[rows],
        "label": samples.labels[rows],
        "original": np.where(original < len(dataset.classes), original, -1),
        "suggested": np.where(is_outlier, -1, scores.suggested),
        "predicted": scores.predicted,
        "p_wrong": scores.p_wrong,
        "p_suggested": scores.posterior[np.arange(len(rows)), scores.suggested],
        "suspect": scores.suspect,
        "outlier": is_outlier,
        "outlier_score": scores.outlier_score,
        "reviewed": trusted,
        "votes": _format_split_votes(samples, [*dataset.classes, *dataset.unseen])[rows],
        "duplicates": set_ids,
        "conflict": is_conflict,
        "leak": is_leak,
        "split": np.full(len(rows), split, object),
        "position": rows,
        "unfamiliar": is_unfamiliar & ~trusted,
        "ambiguous": is_ambiguous[samples.labels[rows]] & ~trusted,
        "target_classes": targets.astype(np.int32),
        "target_probabilities": np.take_along_axis(scores.posterior, targets, 1).astype(np.float32),
    } | ({} if embeddings is None else {"embedding": embeddings})


def _format_split_votes(samples: Samples, classes: list[str]) -> np.ndarray:
    texts = np.full(len(samples), "", object)
    for row, votes in samples.votes.items():
        if len(tally := Counter(sorted(votes)).most_common()) > 1:
            texts[row] = ", ".join(f"{classes[label]} ×{count}" for label, count in tally)
    return texts
