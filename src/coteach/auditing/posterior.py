"""Each sample's true class, by alternately refitting the classifiers and running EM."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from coteach.auditing.arrays import (
    encode_one_hot,
    list_blocks,
    map_parallel,
    normalise_rows,
    softmax,
)
from coteach.auditing.blend import Blend, HeldOutLogits, compute_floors
from coteach.auditing.class_faults import compute_z_score, find_same_classes
from coteach.auditing.config import AuditConfig
from coteach.auditing.em import EmState, Hypothesis, ObservedLabels, fit_plain_model, run_em
from coteach.auditing.noise_model import NoiseModel
from coteach.auditing.pooling import Pooling, Posteriors, compute_overlaps, fit_pooling
from coteach.auditing.sources import (
    FixedSource,
    LogitSource,
    NewRows,
    TrainingRows,
    predict_sources,
)
from coteach.auditing.spot_check import Interval

MAX_DEPENDENT_CLASSES = 256  # That hypothesis's cost grows with the square of the class count.
DOMINANT_SHARE = 0.75
UNINFORMED_NOISE_RATE = 1e-5  # ranks the labels, and flags none


@dataclass(frozen=True)
class ClassMerger:
    """Labels that the features cannot tell apart are audited as one class."""

    ids: np.ndarray  # by class
    representatives: np.ndarray  # by id: its largest class

    def merge_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels >= 0, self.ids[labels], -1)

    def expand(self, posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Restore the original classes. A merged class's probability goes to the row's own label if
        that is a member, and otherwise to the largest member."""
        if len(self.ids) == len(self.representatives):
            return posterior
        result, rows = np.zeros((len(labels), len(self.ids)), "f"), np.flatnonzero(labels >= 0)
        result[:, self.representatives] = posterior
        ids = self.ids[labels[rows]]
        result[rows, self.representatives[ids]] = 0
        result[rows, labels[rows]] = posterior[rows, ids]
        return result


@dataclass(frozen=True)
class PosteriorModel:
    merger: ClassMerger
    first: Blend  # fitted to the labels; the plain hypothesis uses it
    last: Blend  # fitted to the last posterior
    hypotheses: tuple[Hypothesis, ...]  # in the order of `Posteriors`
    pooling: Pooling

    def predict(
        self, sources: Sequence[LogitSource], rows: NewRows, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `posterior`, `pred_probs` and `predicted`, as in `PosteriorEstimate`, for rows
        that were not fitted."""
        blends = self.first, self.last
        coefficients = [blend.coefficients or {} for blend in blends]
        first, last = zip(blends, predict_sources(sources, rows, coefficients), strict=True)
        merger = self.merger
        given, posteriors = merger.merge_labels(labels), []
        for (blend, logits), hypothesis in zip((first, last, last), self.hypotheses, strict=True):
            pred_probs = blend.compute_probabilities(logits, hypothesis.weights)
            posteriors.append(hypothesis.noise.compute_posterior(pred_probs, given))
        posterior = self.pooling.compute_posterior(Posteriors(*posteriors), given)
        predicted = merger.representatives[pred_probs.argmax(1)]
        return merger.expand(posterior, labels), merger.expand(pred_probs, labels), predicted


class PosteriorEstimate(NamedTuple):
    model: PosteriorModel
    posterior: np.ndarray  # (N, classes): from the image and its given label, before any review
    pred_probs: np.ndarray  # from the image alone; a merged class goes to the row's label
    predicted: np.ndarray
    noise_interval: Interval
    held_out_accuracy: float  # of the first round, before any label leaks into its own prediction
    informed: bool
    held_out_predicted: np.ndarray  # the predictions that `held_out_accuracy` scores


def estimate_posterior(
    sources: Sequence[LogitSource],
    rows: TrainingRows,
    observed: ObservedLabels,
    config: AuditConfig,
) -> PosteriorEstimate:
    def prepare_fit(labels: np.ndarray, count: int) -> Callable[[np.ndarray], HeldOutLogits]:
        floors = compute_floors(labels, rows.groups, count)
        return partial(HeldOutLogits, sources, rows, floors=floors, config=config)

    labels, class_count = observed.current, rows.class_count
    is_labelled, fit = labels >= 0, prepare_fit(labels, class_count)
    logits = fit(encode_one_hot(labels, class_count))
    pred_probs = logits.blend(logits.default_weights)
    held_out_predicted = pred_probs.argmax(1)
    accuracy = float((held_out_predicted == labels)[is_labelled].mean())
    evidence_weight = _compute_evidence_weight(logits, pred_probs, labels)
    informed = evidence_weight > 0
    merger = ClassMerger(np.arange(class_count), np.arange(class_count))
    # The user's probabilities, grades and class embeddings have no merged form.
    if informed and not any(isinstance(source, FixedSource) for source in sources):
        merger = _build_merger(
            find_same_classes(pred_probs, logits.logits, labels, config.min_z_score), labels
        )
    merged = ObservedLabels(*map(merger.merge_labels, observed))
    if (merged_count := len(merger.representatives)) < class_count:
        fit = prepare_fit(merged.current, merged_count)
        logits = fit(encode_one_hot(merged.current, merged_count))

    if informed:
        plain = fit_plain_model(logits, merged.given)
        last, states, means = _refit_hypotheses(logits, fit, merged)
        posteriors, is_likelier = (
            Posteriors(plain.posterior, *means),
            states[1].log_likelihood > states[0].log_likelihood,
        )
        pred_probs, states = states[1].pred_probs, [plain, *states]
        hypotheses = tuple(state.hypothesis for state in states)
        pooling, interval = fit_pooling(posteriors, pred_probs, merged.given, is_likelier, config)
        if evidence_weight < 1:
            reliabilities = evidence_weight * pooling.reliabilities
            pooling = msgspec.structs.replace(
                pooling, evidence_weight=evidence_weight, reliabilities=reliabilities
            )
            interval = Interval(evidence_weight * interval.estimate, 0, interval.high)
        posterior = pooling.compute_posterior(posteriors, merged.given)
    else:  # Any noise rate would explain the labels, so none is flagged.
        noise = NoiseModel.build_uniform(class_count, UNINFORMED_NOISE_RATE)
        last, hypotheses = (
            logits.model,
            (Hypothesis(logits.default_weights / logits.default_weights.sum(), noise),) * 3,
        )
        pooling = Pooling(0.0, np.zeros(class_count + 1, "f"), 0.0, np.zeros(class_count))
        posterior = noise.compute_posterior(logits.blend(hypotheses[0].weights), merged.given)
        interval = Interval(UNINFORMED_NOISE_RATE, 0, 1 - 1 / class_count)
    predicted = merger.representatives[pred_probs.argmax(1)]
    model = PosteriorModel(merger, logits.model, last, hypotheses, pooling)
    posterior, pred_probs = (
        merger.expand(posterior, observed.given),
        merger.expand(pred_probs, labels),
    )
    return PosteriorEstimate(
        model, posterior, pred_probs, predicted, interval, accuracy, informed, held_out_predicted
    )


def _compute_evidence_weight(
    logits: HeldOutLogits, pred_probs: np.ndarray, labels: np.ndarray
) -> float:
    """Return the evidence weight: 1 if the features predict the labels, and otherwise 0. With a
    dominant class, whose rare counterpart gives little evidence, half the z-score from any source
    gives 0.5, which flags labels but never overrides one."""
    labels, threshold = labels[is_labelled := labels >= 0], logits.config.min_z_score
    copy_factor = (len(labels) / logits.scene_count) ** 0.5
    blend_z_score, *z_scores = (
        compute_z_score(scores[is_labelled], labels) / copy_factor
        for scores in itertools.chain([pred_probs], map(softmax, logits.logits))
    )
    is_evidence = [source.is_evidence for source in logits.sources]
    if max(itertools.compress(z_scores, is_evidence)) > threshold:
        return 1.0
    is_dominated = np.bincount(labels).max() > DOMINANT_SHARE * len(labels)
    return 0.5 if is_dominated and max(blend_z_score, *z_scores) > threshold / 2 else 0.0


def _refit_hypotheses(
    logits: HeldOutLogits,
    fit: Callable[[np.ndarray], HeldOutLogits],
    observed: ObservedLabels,
) -> tuple[Blend, list[EmState], list[np.ndarray]]:
    """Return the last round's blend and, for the independent and the dependent hypothesis, the last
    state and the mean posterior of two rounds. Late rounds drift, and early ones miss noise."""
    config, weights = logits.config, logits.default_weights
    pred_probs = logits.blend(weights)
    noise = NoiseModel.build_uniform(class_count := pred_probs.shape[1], 0.25)
    states = [
        EmState(
            Hypothesis(weights, noise),
            pred_probs,
            noise.compute_posterior(pred_probs, observed.given),
        )
    ]
    if config.instance_dependence and class_count <= MAX_DEPENDENT_CLASSES:
        slope = config.max_margin_slope
        noise = replace(noise, instance_dependence=config.instance_dependence, margin_slope=slope)
        states.append(states[0]._replace(hypothesis=Hypothesis(weights, noise)))

    def advance_state(state: EmState) -> EmState:
        return run_em(state.hypothesis, state.posterior, logits, observed)

    recent = deque[list[np.ndarray]](maxlen=2)
    max_refit_count = config.refit_count and config.refit_count + config.extra_refit_count
    for round_index in range(max_refit_count + 1):
        if round_index:  # Squaring reduces self-reinforcement through the neighbours' targets.
            targets = normalise_rows((states[0].posterior + states[-1].posterior) ** 2)
            logits.logits.clear()  # The caller still holds the first round's, for their `model`.
            logits = fit(observed.impose_reviews(targets * (observed.given >= 0)[:, None]))
        states = map_parallel(advance_state, states)
        recent.append([state.posterior for state in states])
        if config.refit_count <= round_index < max_refit_count and _has_converged(
            recent[0][-1], states[-1], observed.current >= 0, config.refit_tolerance
        ):
            break
    means = [(first + last) / 2 for first, last in zip(recent[0], recent[-1], strict=True)]
    return logits.model, [states[0], states[-1]], [means[0], means[-1]]


def _has_converged(
    previous_posterior: np.ndarray, state: EmState, is_labelled: np.ndarray, tolerance: float
) -> bool:
    """Return whether the mean change is under `tolerance` or the squared overlap, which is how much
    a refit changes the posterior on clean labels."""
    changes = np.empty(len(is_labelled), np.float32)
    for block in list_blocks(len(changes)):  # By block, to allocate no (N, classes) temporary.
        changes[block] = np.abs(state.posterior[block] - previous_posterior[block]).sum(1) / 2
    overlap = compute_overlaps(state.pred_probs)[is_labelled].mean()
    return bool(changes[is_labelled].mean() < max(tolerance, overlap**2))


def _build_merger(ids: np.ndarray, labels: np.ndarray) -> ClassMerger:
    by_size = np.argsort(-np.bincount(labels[labels >= 0], minlength=len(ids)), kind="stable")
    return ClassMerger(ids, by_size[np.unique(ids[by_size], return_index=True)[1]])
