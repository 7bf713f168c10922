"""Scores every split: the fitted rows from the auditor's fit, and the others as new rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import encode_one_hot
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.embedding import fit_embedder
from coteach.auditing.fitted import SampleScores
from coteach.auditing.neighbours import find_neighbours
from coteach.auditing.outliers import compute_drift, find_unfamiliar_rows
from coteach.auditing.reranking import EMBEDDING_WIDTH
from coteach.data.dataset import Dataset
from coteach.pipeline.embed import FeatureSet
from coteach.storage.record import SplitSummary

MIN_DRIFT = 0.7  # Test images from other contributors than the training ones come to about 0.6.


class SplitScores(NamedTuple):
    rows: np.ndarray  # the positions within the split that were judged
    scores: SampleScores  # with class indices
    is_unfamiliar: np.ndarray
    summary: SplitSummary | None  # None for the fitted rows
    embeddings: np.ndarray | None = None  # compact, for the review page


def score_splits(
    dataset: Dataset,
    score_rows: Callable[[str, np.ndarray], SampleScores],
    fitted_outlier_scores: np.ndarray,
    features: FeatureSet | None,
    is_fitted: bool,
) -> dict[str, SplitScores]:
    """`score_rows` takes a split and its rows. `is_fitted` says that its auditor was fitted on this
    training split, and not another run's. No val or test label reaches the auditor's models."""
    result = {}
    for split, samples in dataset.splits.items():
        if is_fitted and split == "train":
            scores = score_rows(split, rows := np.arange(len(samples)))
            is_unfamiliar = np.zeros(len(rows), bool)
            if features:
                is_unfamiliar = find_unfamiliar_rows(
                    scores.outlier_score, features.index.neighbours
                )
            result[split] = SplitScores(rows, scores, is_unfamiliar, None)
            continue
        # A download's unlabelled test images are no part of an audit, but a new batch's are.
        is_judged = (samples.labels < len(dataset.classes)) & (
            (samples.labels >= 0) | (not is_fitted)
        )
        if len(rows := np.flatnonzero(is_judged)):
            summary = _summarise_scores(scores := score_rows(split, rows), fitted_outlier_scores)
            is_unfamiliar = np.full(len(rows), summary.has_drifted)
            if features:
                scaled = features.index.scaling.view_scaled(features.features[split][rows])
                is_unfamiliar |= find_unfamiliar_rows(scores.outlier_score, find_neighbours(scaled))
            result[split] = SplitScores(rows, scores, is_unfamiliar, summary)
    if features and result:
        embedder = fit_embedder(max(features.features.values(), key=len), EMBEDDING_WIDTH)
        for split, judged in result.items():
            embeddings = embedder.embed_features(features.features[split])[judged.rows]
            result[split] = judged._replace(embeddings=embeddings)
    return result


def collect_fitted_scores(auditor: LabelAuditor, is_labelled: np.ndarray) -> SampleScores:
    """The auditor may have been given labels from the class names for unlabelled rows."""
    p_wrong = np.where(is_labelled, auditor.p_wrong_, np.nan)
    verdicts = (
        p_wrong,
        auditor.suspect_ & is_labelled,
        auditor.suggested_,
        auditor.held_out_predicted_,
    )
    return SampleScores(
        *verdicts, auditor.outlier_score_, auditor.posterior_, np.full(len(p_wrong), -1)
    )


def impose_reviews(scores: SampleScores, labels: np.ndarray, trusted: np.ndarray) -> None:
    scores.p_wrong[trusted], scores.suspect[trusted] = 0, False
    scores.suggested[trusted] = labels[trusted]
    scores.posterior[trusted] = encode_one_hot(labels[trusted], scores.posterior.shape[1])


def _summarise_scores(scores: SampleScores, fitted_outlier_scores: np.ndarray) -> SplitSummary:
    count, p_wrong = len(scores.p_wrong), scores.p_wrong[~np.isnan(scores.p_wrong)]
    drift = compute_drift(scores.outlier_score, fitted_outlier_scores)
    # A mean of uniform ranks has a variance of 1 / 12 n.
    has_drifted = drift > max(
        MIN_DRIFT, 0.5 + 3 * ((1 / count + 1 / len(fitted_outlier_scores)) / 12) ** 0.5
    )
    noise_rate = float(p_wrong.sum(dtype=float) / max(len(p_wrong), 1))
    return SplitSummary(
        count,
        noise_rate,
        int(scores.suspect.sum()),
        round(drift, 3),
        has_drifted,
        count - len(p_wrong),
    )
