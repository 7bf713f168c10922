"""The posterior of every row, in bounded memory. The models are fitted on a sample of whole groups,
and score the other rows as new ones. Up to `MAX_FITTED_ROWS`, the sample is all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from coteach.auditing.arrays import iterate_parallel
from coteach.auditing.config import AuditConfig
from coteach.auditing.em import ObservedLabels
from coteach.auditing.feature_models import FeatureModels, References
from coteach.auditing.folds import FOLD_COUNT
from coteach.auditing.index import FeatureIndex
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.posterior import PosteriorEstimate, estimate_posterior
from coteach.auditing.sources import LogitSource, NewFeatures, NewRows, TrainingRows, list_sources
from coteach.auditing.zero_shot import ZeroShot

MAX_FITTED_ROWS, MAX_FITTED_CELLS = 2**17, 50_000_000  # cells: rows × classes
MIN_ROWS_PER_CLASS = 50
BLOCK_CELLS = 2**21


@dataclass(frozen=True, kw_only=True)
class AuditProblem:
    """The inputs of one fit. The sources read `probabilities` if there are any, or else `index`."""

    index: FeatureIndex | None
    probabilities: np.ndarray | None
    observed: ObservedLabels
    groups: np.ndarray
    scenes: np.ndarray
    class_count: int
    is_ordered: bool
    config: AuditConfig
    seed: int
    zero_shot: ZeroShot | None = None

    def list_sources(self) -> list[LogitSource]:
        has_probabilities = self.probabilities is not None
        return list_sources(
            self.config,
            has_probabilities=has_probabilities,
            is_ordered=self.is_ordered,
            zero_shot=self.zero_shot,
        )


def fit_posterior(problem: AuditProblem) -> tuple[PosteriorEstimate, References | None]:
    labels = problem.observed.current
    is_fitted = select_fitted_rows(labels, problem.groups, problem.class_count, problem.seed)
    rows = np.flatnonzero(is_fitted)
    estimate, references = _fit_rows(problem, rows)
    if not is_fitted.all():
        estimate = _score_other_rows(problem, is_fitted, estimate, references)
    return estimate, references and replace(references, voter_rows=rows[references.voter_rows])


def select_fitted_rows(
    labels: np.ndarray, groups: np.ndarray, class_count: int, seed: int
) -> np.ndarray:
    """Return a mask of whole groups, with about equally many rows of each label and all of a rare
    one. Selecting by label does not change the posterior of the true class."""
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
    problem: AuditProblem, rows: np.ndarray
) -> tuple[PosteriorEstimate, References | None]:
    observed, config = (
        ObservedLabels(*(labels[rows] for labels in problem.observed)),
        problem.config,
    )
    groups, is_labelled = problem.groups[rows], observed.current >= 0
    models = probabilities = None
    if problem.probabilities is not None:
        probabilities = problem.probabilities[rows]
        config = replace(
            config,
            sharpness=config.given_sharpness,
            sharpness_class_rows=0,
            min_plain_weight=config.given_plain_weight,
            refit_count=0,
        )
    else:
        assert problem.index is not None
        index = problem.index.select_rows(rows)
        models = FeatureModels(index, np.where(is_labelled, groups, -1), config, problem.seed)
    training_rows = TrainingRows(
        models=models,
        probabilities=probabilities,
        groups=groups,
        scene_count=len(np.unique(problem.scenes[rows][is_labelled])),
        class_count=problem.class_count,
        is_ordered=problem.is_ordered,
    )
    estimate = estimate_posterior(problem.list_sources(), training_rows, observed, config)
    return estimate, models.references if models else None


def _score_other_rows(
    problem: AuditProblem,
    is_fitted: np.ndarray,
    fitted: PosteriorEstimate,
    references: References | None,
) -> PosteriorEstimate:
    """Extend `fitted` to all rows. A row's voters are its neighbours outside its own group, whether
    or not they were fitted."""
    model, groups, index, observed = fitted.model, problem.groups, problem.index, problem.observed
    sources, voter_labels = problem.list_sources(), observed.current

    def score_block(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if references and index:
            voters, distances = (part[rows] for part in index.neighbours)
            is_voter = (groups[voters] != groups[rows, None]) & (voter_labels[voters] >= 0)
            neighbours = Neighbours(voters, np.where(is_voter, distances, np.inf))
            new_rows = NewRows(
                NewFeatures(index.scaled[rows], references, neighbours, voter_labels)
            )
        else:
            assert problem.probabilities is not None
            new_rows = NewRows(probabilities=problem.probabilities[rows])
        return model.predict(sources, new_rows, observed.given[rows])

    parts = fitted.posterior, fitted.pred_probs, fitted.predicted
    results = [np.empty((len(groups), *part.shape[1:]), part.dtype) for part in parts]
    others = np.flatnonzero(~is_fitted)
    width = max(problem.config.landmark_count, problem.class_count)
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
