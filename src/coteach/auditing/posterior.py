"""Each sample's true class, by alternately refitting the classifiers and running EM."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from coteach.auditing.arrays import encode_one_hot, map_parallel, normalise_rows
from coteach.auditing.blend import Blend, HeldOutLogits, compute_floors
from coteach.auditing.config import AuditConfig
from coteach.auditing.em import (
    INITIAL_NOISE_RATE,
    EmState,
    Hypothesis,
    ObservedLabels,
    fit_plain_model,
    run_em_step,
)
from coteach.auditing.merged_classes import ClassMerger
from coteach.auditing.noise_model import NoiseModel
from coteach.auditing.pooling import Evidence, Pooling, Posteriors, compute_overlaps, fit_pooling
from coteach.auditing.separability import (
    ConfusedPair,
    discount_pairs,
    find_confused_pairs,
    weigh_evidence,
)
from coteach.auditing.sources import (
    LogitSource,
    NewRows,
    TrainingRows,
    ZeroShotSource,
    predict_sources,
)
from coteach.auditing.spot_check import Interval

MAX_DEPENDENT_CLASSES = 256  # That hypothesis's cost grows with the square of the class count.
UNINFORMED_NOISE_RATE = 1e-5  # ranks the labels, and flags none


@dataclass(frozen=True)
class PosteriorModel:
    first: Blend  # fitted to the labels; the plain hypothesis uses it
    last: Blend  # fitted to the last posterior
    hypotheses: tuple[Hypothesis, ...]  # in the order of `Posteriors`
    pooling: Pooling
    merger: ClassMerger | None = None

    def predict(
        self, sources: Sequence[LogitSource], rows: NewRows, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `posterior`, `pred_probs` and `predicted`, as in `PosteriorEstimate`, for rows
        that were not fitted."""
        blends, merger = (self.first, self.last), self.merger
        coefficients = [blend.coefficients or {} for blend in blends]
        first, last = zip(blends, predict_sources(sources, rows, coefficients), strict=True)
        given, posteriors = merger.merge_labels(labels) if merger else labels, []
        for (blend, logits), hypothesis in zip((first, last, last), self.hypotheses, strict=True):
            pred_probs = blend.compute_probabilities(logits, hypothesis.weights)
            posteriors.append(hypothesis.noise.compute_posterior(pred_probs, given))
        posterior = self.pooling.compute_posterior(Posteriors(*posteriors), given)
        if not merger:
            discounted = discount_pairs(pred_probs, labels, self.pooling.confused_pairs)
            return posterior, discounted, pred_probs.argmax(1)
        predicted = merger.representatives[pred_probs.argmax(1)]
        return merger.expand(posterior, labels), merger.expand(pred_probs, labels), predicted

    def list_confused_pairs(self) -> Sequence[ConfusedPair]:
        return self.merger.list_pairs() if self.merger else self.pooling.confused_pairs

    def compute_reliabilities(self) -> np.ndarray:
        """Return, by class, how well its mistakes can be told from overlap with other classes."""
        result = self.pooling.reliabilities[self.merger.ids if self.merger else slice(None)].copy()
        for first, second, weight in self.list_confused_pairs():
            result[[first, second]] = result[[first, second]].clip(max=weight)
        return result


class PosteriorEstimate(NamedTuple):
    model: PosteriorModel
    posterior: np.ndarray  # (N, classes): from the image and its given label, before any review
    pred_probs: np.ndarray  # from the image alone; a confused pair goes to the row's label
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
    labels, given, class_count = observed.current, observed.given, rows.class_count
    floors, is_labelled = compute_floors(labels, rows.groups, class_count), labels >= 0
    fit = partial(HeldOutLogits, sources, rows, floors=floors, config=config)
    initial_labels = labels
    for source in sources:
        initial_labels = source.correct_labels(rows, initial_labels)
    logits = fit(observed.impose_reviews(encode_one_hot(initial_labels, class_count)))
    pred_probs = logits.blend(logits.default_weights)
    held_out_predicted = pred_probs.argmax(1)
    accuracy = float((held_out_predicted == labels)[is_labelled].mean())
    evidence_logits = (
        part[is_labelled]
        for part, source in zip(logits.logits, sources, strict=True)
        if source.is_evidence
    )
    rows_per_scene = is_labelled.sum() / rows.scene_count
    if evidence_weight := weigh_evidence(evidence_logits, labels[is_labelled], rows_per_scene):
        vectors = (s.classifier.weights.T for s in sources if isinstance(s, ZeroShotSource))
        names = next(vectors, None)
        # Neighbouring grades are distinct by the user's definition.
        pairs = [] if rows.is_ordered else find_confused_pairs(pred_probs, labels, names)
        plain = fit_plain_model(logits, given)
        last, states, means, overlaps = _refit_hypotheses(logits, fit, observed)
        posteriors, pred_probs = Posteriors(plain.posterior, *means), states[1].pred_probs
        hypotheses = tuple(state.hypothesis for state in (plain, *states))
        gain = _compare_hypotheses(states[0], states[1], observed, config)
        evidence = Evidence(evidence_weight, tuple(pairs), gain, overlaps, rows.scene_count)
        pooling, interval = fit_pooling(posteriors, given, evidence, config)
        posterior = pooling.compute_posterior(posteriors, given)
    else:  # Any noise rate would explain the labels, so none is flagged.
        noise = NoiseModel.build_uniform(class_count, UNINFORMED_NOISE_RATE)
        weights = logits.default_weights / logits.default_weights.sum()
        last, hypotheses = logits.model, (Hypothesis(weights, noise),) * 3
        pooling = Pooling(0.0, np.zeros(class_count + 1, "f"), 0.0, np.zeros(class_count))
        posterior = noise.compute_posterior(logits.blend(weights), given)
        interval = Interval(UNINFORMED_NOISE_RATE, 0, 1 - 1 / class_count)
    return PosteriorEstimate(
        model=PosteriorModel(logits.model, last, hypotheses, pooling),
        posterior=posterior,
        pred_probs=discount_pairs(pred_probs, labels, pooling.confused_pairs),
        predicted=pred_probs.argmax(1),
        noise_interval=interval,
        held_out_accuracy=accuracy,
        informed=evidence_weight > 0,
        held_out_predicted=held_out_predicted,
    )


def _refit_hypotheses(
    logits: HeldOutLogits,
    fit: Callable[[np.ndarray], HeldOutLogits],
    observed: ObservedLabels,
) -> tuple[Blend, list[EmState], list[np.ndarray], np.ndarray]:
    """Return the last round's blend; for the independent and the dependent hypothesis, the last
    state and the mean posterior of two rounds, since successive rounds oscillate; and each row's
    mean overlap in all rounds, since refits lower it even where the classes do overlap."""
    config, weights = logits.config, logits.default_weights
    pred_probs = logits.blend(weights)
    noise = NoiseModel.build_uniform(class_count := pred_probs.shape[1], INITIAL_NOISE_RATE)
    posterior = noise.compute_posterior(pred_probs, observed.given)
    states = [EmState(Hypothesis(weights, noise), pred_probs, posterior)]
    del pred_probs, posterior
    if config.instance_dependence and class_count <= MAX_DEPENDENT_CLASSES:
        slope = config.max_margin_slope
        noise = replace(noise, instance_dependence=config.instance_dependence, margin_slope=slope)
        states.append(states[0]._replace(hypothesis=Hypothesis(weights, noise)))

    def advance_state(state: EmState) -> EmState:
        return run_em_step(state.hypothesis, state.posterior, logits, observed)

    states, recent = map_parallel(advance_state, states), deque[list[np.ndarray]](maxlen=2)
    overlaps = []
    for round_index in range(config.refit_count + 1):
        if round_index:
            logits.logits.clear()  # The caller still holds the first round's, for their `model`.
            logits = fit(_compute_targets(states[0], states[-1], observed, config))
        states = map_parallel(advance_state, states)
        recent.append([state.posterior for state in states])
        overlaps.append(compute_overlaps(states[-1].pred_probs))
    means = [(first + last) / 2 for first, last in zip(recent[0], recent[-1], strict=True)]
    return logits.model, [states[0], states[-1]], [means[0], means[-1]], np.mean(overlaps, 0)


def _compare_hypotheses(
    independent: EmState, dependent: EmState, observed: ObservedLabels, config: AuditConfig
) -> float:
    """Return the log odds for `dependent`, from its gain in held-out likelihood per wrong label.
    The total gain would be decisive on many rows, although neither hypothesis is exact."""
    noise_rate = observed.estimate_noise_rate(dependent.posterior) + config.default_noise_rate
    gain = dependent.log_likelihood - independent.log_likelihood
    return float(gain / noise_rate / config.likelihood_scale)


def _compute_targets(
    independent: EmState, dependent: EmState, observed: ObservedLabels, config: AuditConfig
) -> np.ndarray:
    """Return the targets of a refit. Each hypothesis is weighted by its held-out likelihood, and
    the given label keeps a share, so that a class boundary cannot drift from round to round."""
    weight = np.float32(
        special.expit(_compare_hypotheses(independent, dependent, observed, config))
    )
    targets = weight * dependent.posterior + (1 - weight) * independent.posterior
    # Squaring reduces a label's self-reinforcement through its neighbours' targets.
    targets = normalise_rows(np.square(targets, out=targets))
    rows = np.flatnonzero(observed.given >= 0)
    targets *= np.float32(1 - config.label_share) * (observed.given >= 0)[:, None]
    targets[rows, observed.given[rows]] += config.label_share
    return observed.impose_reviews(targets)
