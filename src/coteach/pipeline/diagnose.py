"""The audit, outliers, duplicates and votes, joined into one row for each scored image."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from coteach.auditing.search import SearchIndex
from coteach.auditing.spot_check import compute_wilson_interval
from coteach.data.dataset import Dataset, Samples, Skipped
from coteach.errors import quote_name
from coteach.pipeline.duplicates import Duplicates, format_duplicates_csv
from coteach.pipeline.embed import FeatureSet
from coteach.pipeline.evaluate import summarise_accuracy
from coteach.pipeline.scoring import SplitScores
from coteach.pipeline.search_index import build_search_index, rank_unlabelled
from coteach.storage.findings import Findings
from coteach.storage.record import (
    AuditSummary,
    FeatureSource,
)
from coteach.storage.tags import TagFindings

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Diagnosis:
    findings: Findings
    summary: AuditSummary
    duplicates_csv: str
    unjudged: list[Skipped]  # the readable images that `findings` lacks
    search_index: SearchIndex | None  # None without features
    order: np.ndarray  # of the findings, among the rows of the splits as they were scored
    tags: TagFindings | None = None


def build_diagnosis(
    dataset: Dataset,
    classes: list[str],
    by_split: dict[str, SplitScores],
    own_columns: dict[str, Columns],
    duplicates: Duplicates,
    features: FeatureSet | None,
    source: FeatureSource | None,
    reference_run: str | None = None,
) -> Diagnosis:
    """The summary's counts are of the training split; with a `reference_run`, of every split.

    `own_columns` are by split: those that depend on the kind of target.
    """
    parts = [
        _build_columns(dataset, split, scores, duplicates, own_columns[split])
        for split, scores in by_split.items()
    ]
    columns: dict[str, Any] = {
        name: np.concatenate([part[name] for part in parts]) for name in parts[0]
    }
    is_counted = (columns["split"] == "train") | bool(reference_run)

    def count_rows(flags: np.ndarray) -> int:
        return int((flags & is_counted).sum())

    leak_count = duplicates.count_leaks(dataset)
    labels = np.where(is_counted, columns["label"], -1)
    wrong_count = float(columns["p_wrong"][labels >= 0].sum(dtype=float))
    rate, low, high = compute_wilson_interval(wrong_count, max(count_rows(labels >= 0), 1))
    score = summarise_accuracy(labels, columns["predicted"], classes)
    summary = AuditSummary(
        noise_rate=rate,
        noise_interval=(low, high),
        held_out_score=score,
        suspects=count_rows(columns["suspect"]),
        held_out_accuracy=score.accuracy if score else 0.0,
        outliers=count_rows(columns["outlier"]),
        unlabelled=count_rows(columns["label"] < 0),
        reviewed=int(columns["reviewed"].sum()),
        conflicting_duplicates=count_rows(columns["conflict"]),
        leaks=leak_count,
        is_instance_dependent=False,
        split_votes=count_rows(columns["votes"] != ""),
        splits={split: scores.summary for split, scores in by_split.items() if scores.summary},
        unfamiliar=count_rows(columns["unfamiliar"]),
        leaked_images=leak_count,
        reference_run=reference_run,
        features=source,
    )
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
    findings = Findings.from_columns(columns, [sources[row] for row in order], classes)
    counts = {name: len(rows) for name, rows in findings.group_by_finding().items()}
    summary = structs.replace(summary, finding_counts=counts | {"leaks": summary.leaked_images})
    return Diagnosis(
        findings,
        summary,
        format_duplicates_csv(dataset, duplicates),
        _list_unjudged(dataset, by_split),
        index.reorder_rows(order) if index else None,
        order,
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


def _build_columns(
    dataset: Dataset, split: str, judged: SplitScores, duplicates: Duplicates, own: Columns
) -> Columns:
    samples, (rows, scores, is_unfamiliar, _, embeddings) = dataset.splits[split], judged
    trusted, original = samples.trusted[rows], samples.original[rows]
    is_outlier = own["outlier"] & ~trusted
    set_ids, is_conflict, is_leak = (
        dataset.divide_by_split(part)[split][rows] for part in duplicates[:3]
    )
    return (
        own
        | {
            "image": np.array(samples.names, object)[rows],
            "label": samples.labels[rows],
            "original": np.where(original < len(dataset.classes), original, -1),
            "suggested": np.where(is_outlier, -1, scores.suggested),
            "predicted": scores.predicted,
            "p_wrong": scores.p_wrong,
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
        }
        | ({} if embeddings is None else {"embedding": embeddings})
    )


def _format_split_votes(samples: Samples, classes: list[str]) -> np.ndarray:
    texts = np.full(len(samples), "", object)
    for row, votes in samples.votes.items():
        if len(tally := Counter(sorted(votes)).most_common()) > 1:
            texts[row] = ", ".join(f"{classes[label]} ×{count}" for label, count in tally)
    return texts
