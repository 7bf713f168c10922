"""Each sample's true class, by alternately refitting the classifiers and running EM."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from coteach.auditing.arrays import encode_one_hot, map_parallel, normalise_rows, softmax
from coteach.auditing.blend import Blend, HeldOutLogits, compute_floors
from coteach.auditing.class_faults import compute_z_score, find_same_classes
from coteach.auditing.classifiers import (
    Classifiers,
    Coefficients,
    FeatureClassifiers,
    append_ordinal_logits,
)
from coteach.auditing.config import AuditConfig
from coteach.auditing.em import EmState, Hypothesis, ObservedLabels, fit_plain_model, run_em
from coteach.auditing.noise_model import NoiseModel
from coteach.auditing.pooling import Pooling, Posteriors, compute_overlaps, fit_pooling
from coteach.auditing.spot_check import Interval

MAX_DEPENDENT_CLASSES = 256  # That hypothesis's cost grows with the square of the class count.
DOMINANT_SHARE = 0.75
UNINFORMED_NOISE_RATE = 1e-5  # enough to rank labels that all stand


@dataclass(frozen=True)
class ClassMerger:
    """Labels that the features cannot tell apart are audited as one class."""

    ids: np.ndarray  # by class
    representatives: np.ndarray  # by id: its largest class

    def merge_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels >= 0, self.ids[labels], -1)

    def expand(self, posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A merged class's probability goes to the row's own label, or else to the largest."""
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

    @property
    def coefficients(self) -> list[Coefficients]:
        """Of the first and the last blend; none if probabilities stand in for the classifiers."""
        return [blend.coefficients for blend in (self.first, self.last) if blend.coefficients]

    def predict(
        self, logits_by_blend: list[list[np.ndarray]], labels: np.ndarray, is_ordered: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`posterior`, `pred_probs` and `predicted`, for rows that were not fitted."""
        if is_ordered:
            logits_by_blend = list(map(append_ordinal_logits, logits_by_blend))
        first, last = zip((self.first, self.last), logits_by_blend, strict=True)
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
    classifiers: Classifiers,
    observed: ObservedLabels,
    groups: np.ndarray,
    scene_count: int,
    class_count: int,
    config: AuditConfig,
) -> PosteriorEstimate:
    def prepare_fit(labels: np.ndarray, count: int) -> Callable[[np.ndarray], HeldOutLogits]:
        floors = compute_floors(labels, groups, count)
        return partial(
            HeldOutLogits, classifiers, floors=floors, scene_count=scene_count, config=config
        )

    labels = observed.current
    is_labelled, fit = labels >= 0, prepare_fit(labels, class_count)
    logits = fit(encode_one_hot(labels, class_count))
    pred_probs = logits.blend(logits.default_weights)
    held_out_predicted = pred_probs.argmax(1)
    accuracy = float((held_out_predicted == labels)[is_labelled].mean())
    credence = _assess_evidence(logits, pred_probs, labels)
    informed = credence > 0
    merger = ClassMerger(np.arange(class_count), np.arange(class_count))
    if informed and isinstance(classifiers, FeatureClassifiers):
        merger = _build_merger(
            find_same_classes(pred_probs, logits.logits, labels, config.min_z_score), labels
        )
    merged = ObservedLabels(*map(merger.merge_labels, observed))
    if (merged_count := len(merger.representatives)) < class_count:
        fit = prepare_fit(merged.current, merged_count)
        logits = fit(encode_one_hot(merged.current, merged_count))

    if informed:
        plain = fit_plain_model(logits, merged.given)
        last, states, means = _refit_hypotheses(logits, fit, merged, classifiers.refit_count)
        posteriors, is_likelier = (
            Posteriors(plain.posterior, *means),
            states[1].log_likelihood > states[0].log_likelihood,
        )
        pred_probs, states = states[1].pred_probs, [plain, *states]
        hypotheses = tuple(state.hypothesis for state in states)
        pooling, interval = fit_pooling(posteriors, pred_probs, merged.given, is_likelier, config)
        if credence < 1:
            reliabilities = credence * pooling.reliabilities
            pooling = replace(pooling, credence=credence, reliabilities=reliabilities)
            interval = Interval(credence * interval.estimate, 0, interval.high)
        posterior = pooling.compute_posterior(posteriors, merged.given)
    else:  # Any noise rate would explain the labels, so they all stand.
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


def _assess_evidence(logits: HeldOutLogits, pred_probs: np.ndarray, labels: np.ndarray) -> float:
    """Whether the features predict the labels: 1, 0, or a half, which flags labels for review and
    never outweighs one. Beside a dominant class, a few true members of a rare one are all the
    evidence that there can be, and one classifier may see what the blend does not."""
    labels, threshold = labels[is_labelled := labels >= 0], logits.config.min_z_score
    copy_factor = (len(labels) / logits.scene_count) ** 0.5
    blend, first, discriminant, *rest = (
        compute_z_score(scores[is_labelled], labels) / copy_factor
        for scores in itertools.chain([pred_probs], map(softmax, logits.logits))
    )
    # The discriminant has a little of each row's own label, which adds up over many classes.
    if max([first, *rest[:1]]) > threshold:
        return 1.0
    is_dominated = np.bincount(labels).max() > DOMINANT_SHARE * len(labels)
    return 0.5 if is_dominated and max(blend, first, discriminant, *rest) > threshold / 2 else 0.0


def _refit_hypotheses(
    logits: HeldOutLogits,
    fit: Callable[[np.ndarray], HeldOutLogits],
    observed: ObservedLabels,
    refit_count: int,
) -> tuple[Blend, list[EmState], list[np.ndarray]]:
    """The last round's classifiers; and for the independent and the dependent hypothesis, its last
    state and its mean posterior over two rounds. Late rounds drift, and early ones miss noise."""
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
    max_refit_count = refit_count and refit_count + config.extra_refit_count
    for round_index in range(max_refit_count + 1):
        if round_index:  # Squaring damps a label's echo through its neighbours' targets.
            targets = normalise_rows((states[0].posterior + states[-1].posterior) ** 2)
            logits.logits.clear()  # The caller still holds the first round's, for their `model`.
            logits = fit(observed.impose_reviews(targets * (observed.given >= 0)[:, None]))
        states = map_parallel(advance_state, states)
        recent.append([state.posterior for state in states])
        if round_index >= refit_count and _has_converged(
            recent[0][-1], states[-1], observed.current >= 0, config.refit_tolerance
        ):
            break
    means = [(first + last) / 2 for first, last in zip(recent[0], recent[-1], strict=True)]
    return logits.model, [states[0], states[-1]], [means[0], means[-1]]


def _has_converged(
    previous_posterior: np.ndarray, state: EmState, is_labelled: np.ndarray, tolerance: float
) -> bool:
    """A change under the squared overlap is drift: refitting finds that much on clean labels."""
    changes = np.abs(state.posterior - previous_posterior).sum(1) / 2
    overlap = compute_overlaps(state.pred_probs)[is_labelled].mean()
    return bool(changes[is_labelled].mean() < max(tolerance, overlap**2))


def _build_merger(ids: np.ndarray, labels: np.ndarray) -> ClassMerger:
    by_size = np.argsort(-np.bincount(labels[labels >= 0], minlength=len(ids)), kind="stable")
    return ClassMerger(ids, by_size[np.unique(ids[by_size], return_index=True)[1]])
