"""Every row's posterior, in bounded memory: the models are fitted on a sample of whole groups, and
score the other rows as new ones. Up to `MAX_FITTED_ROWS`, the sample is all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from coteach.auditing.arrays import iterate_parallel
from coteach.auditing.classifiers import (
    Classifiers,
    FeatureClassifiers,
    GivenProbabilities,
    OrderedClassifiers,
    References,
    compute_given_logits,
)
from coteach.auditing.config import AuditConfig
from coteach.auditing.em import ObservedLabels
from coteach.auditing.folds import FOLD_COUNT
from coteach.auditing.index import FeatureIndex
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.posterior import PosteriorEstimate, estimate_posterior

MAX_FITTED_ROWS, MAX_FITTED_CELLS = 2**17, 50_000_000  # cells: rows × classes
MIN_ROWS_PER_CLASS = 50
BLOCK_CELLS = 2**21


@dataclass(frozen=True)
class Evidence:
    """What the classifiers read: `probabilities` if there are any, and otherwise `index`."""

    index: FeatureIndex | None
    probabilities: np.ndarray | None
    groups: np.ndarray
    scenes: np.ndarray
    class_count: int
    is_ordered: bool


def fit_posterior(
    evidence: Evidence, observed: ObservedLabels, config: AuditConfig, seed: int
) -> tuple[PosteriorEstimate, References | None]:
    is_fitted = select_fitted_rows(observed.current, evidence.groups, evidence.class_count, seed)
    rows = np.flatnonzero(is_fitted)
    estimate, references = _fit_rows(evidence, rows, observed, config, seed)
    if not is_fitted.all():
        estimate = _score_other_rows(evidence, is_fitted, estimate, references, observed, config)
    return estimate, references and replace(references, voter_rows=rows[references.voter_rows])


def select_fitted_rows(
    labels: np.ndarray, groups: np.ndarray, class_count: int, seed: int
) -> np.ndarray:
    """A mask of whole groups, with about as many rows of each label and all of a rare one. A
    selection by label leaves the true class's distribution, given image and label, as it is."""
    size = min(MAX_FITTED_ROWS, MAX_FITTED_CELLS // class_count)
    size = max(size, MIN_ROWS_PER_CLASS * class_count)
    if len(labels) <= size:
        return np.ones(len(labels), bool)
    counts = np.bincount(labels + 1)
    ordered = np.sort(counts)
    quota = ((size - ordered.cumsum() + ordered) / np.arange(len(counts), 0, -1)).max()
    # Each label needs enough groups to be learned with one of them left out.
    pairs = np.unique(groups * len(counts) + labels + 1)
    group_counts = np.bincount(pairs % len(counts), minlength=len(counts))
    chances = np.maximum(quota / counts.clip(1), FOLD_COUNT**2 / group_counts.clip(1))
    by_group = np.zeros(groups.max() + 1)
    np.maximum.at(by_group, groups, chances[labels + 1])
    return np.asarray((np.random.default_rng(seed).random(len(by_group)) < by_group)[groups])


def _fit_rows(
    evidence: Evidence, rows: np.ndarray, observed: ObservedLabels, config: AuditConfig, seed: int
) -> tuple[PosteriorEstimate, References | None]:
    observed = ObservedLabels(*(labels[rows] for labels in observed))
    groups, is_labelled = evidence.groups[rows], observed.current >= 0
    classifiers: Classifiers
    if evidence.probabilities is not None:
        classifiers = GivenProbabilities(evidence.probabilities[rows], config)
        config = replace(
            config, sharpness=config.given_sharpness, min_plain_weight=config.given_plain_weight
        )
    else:
        assert evidence.index is not None
        index = evidence.index.select_rows(rows)
        classifiers = FeatureClassifiers(index, np.where(is_labelled, groups, -1), config, seed)
    if evidence.is_ordered:
        classifiers = OrderedClassifiers(classifiers, config)
    scene_count = len(np.unique(evidence.scenes[rows][is_labelled]))
    estimate = estimate_posterior(
        classifiers, observed, groups, scene_count, evidence.class_count, config
    )
    return estimate, classifiers.references


def _score_other_rows(
    evidence: Evidence,
    is_fitted: np.ndarray,
    fitted: PosteriorEstimate,
    references: References | None,
    observed: ObservedLabels,
    config: AuditConfig,
) -> PosteriorEstimate:
    """A row's neighbours among all the rows vote, unless they are in its group."""
    model, groups, index = fitted.model, evidence.groups, evidence.index
    voter_labels = model.merger.merge_labels(observed.current)
    fits = [replace(fit, voter_labels=voter_labels) for fit in model.coefficients]

    def score_block(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if references and index:
            voters, distances = (part[rows] for part in index.neighbours)
            is_voter = (groups[voters] != groups[rows, None]) & (voter_labels[voters] >= 0)
            neighbours = Neighbours(voters, np.where(is_voter, distances, np.inf))
            logits = references.predict_logits(index.scaled[rows], neighbours, fits, config)
        else:
            assert evidence.probabilities is not None
            logits = [compute_given_logits(evidence.probabilities[rows], config)] * 2
        return model.predict(logits, observed.given[rows], evidence.is_ordered)

    parts = fitted.posterior, fitted.pred_probs, fitted.predicted
    results = [np.empty((len(groups), *part.shape[1:]), part.dtype) for part in parts]
    others, width = np.flatnonzero(~is_fitted), max(config.landmark_count, evidence.class_count)
    blocks = np.array_split(others, 1 + len(others) * width // BLOCK_CELLS)
    for result, part in zip(results, parts, strict=True):
        result[is_fitted] = part
    for rows, scored in zip(blocks, iterate_parallel(score_block, blocks), strict=True):
        for result, part in zip(results, scored, strict=True):
            result[rows] = part
    posterior, pred_probs, predicted = results
    interval = fitted.noise_interval.move_to(observed.estimate_noise_rate(posterior))
    # The sample favours rare labels, so the accuracy is taken over all the rows.
    held_out_predicted, labels = predicted.copy(), observed.current
    held_out_predicted[is_fitted] = fitted.held_out_predicted
    return fitted._replace(
        posterior=posterior,
        pred_probs=pred_probs,
        predicted=predicted,
        noise_interval=interval,
        held_out_accuracy=float((held_out_predicted == labels)[labels >= 0].mean()),
        held_out_predicted=held_out_predicted,
    )
