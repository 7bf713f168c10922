"""Splits labelled inputs, trains a method's networks, and calibrates their ensemble."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import torch
from msgspec import structs

from coteach import distributed, progress
from coteach.auditing.arrays import encode_one_hot, sort_by_content
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.folds import select_holdout
from coteach.auditing.outliers import NoveltyModel
from coteach.config.plan import Plan, apply_plan, make_plan
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.methods import get_method
from coteach.methods.base import Method, Task
from coteach.models.hardware import preserve_random_state
from coteach.models.network import Ensemble
from coteach.storage.record import ValidationSource
from coteach.training.held_out import assess_held_out
from coteach.training.learner import NetworkLearner
from coteach.training.loop import Loop
from coteach.training.modes import FrozenMode, TrainingMode
from coteach.training.prior import build_prior, fit_prior_weight
from coteach.training.store import Store
from coteach.training.temperature import fit_logit_scale, scale_logits
from coteach.training.validation import Score, Validation, validate_networks
from coteach.training.weighting import apply_class_weights, check_weighting

MAX_AUDIT_VALIDATION_ROWS = 4000  # enough to choose k*, or a temperature
CALIBRATION_SHARE = 0.2


class TeacherTargets(NamedTuple):
    """For each training sample, labelled or not."""

    posterior: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Labels:
    class_count: int
    training: np.ndarray  # −1: unlabelled
    validation: np.ndarray  # of the inputs that follow the training samples
    groups: np.ndarray
    trusted: np.ndarray
    auditor: LabelAuditor | None
    clean: np.ndarray | None = None  # the training labels before injected noise, to validate on
    class_weights: np.ndarray | None = None
    sample_weights: np.ndarray | None = None
    validation_posterior: np.ndarray | None = None  # the audit's, to calibrate fine-tuned networks
    teacher: TeacherTargets | None = None  # for a student

    def fit_networks(self, mode: TrainingMode, settings: Settings, store: Store) -> "FitResult":
        return fit_networks(mode, self, settings, store)

    def append_unlabelled(self, count: int) -> Self:
        weights = self.sample_weights
        return replace(
            self,
            training=np.pad(self.training, (0, count), constant_values=-1),
            groups=np.r_[self.groups, self.groups.max() + 1 + np.arange(count)],
            trusted=np.pad(self.trusted, (0, count)),
            sample_weights=None if weights is None else np.pad(weights, (0, count), "mean"),
        )

    def get_posterior(self) -> np.ndarray | None:
        if self.teacher:
            return self.teacher.posterior
        return self.auditor.posterior_ if self.auditor else None


@dataclass(frozen=True)
class FitResult:
    model: Ensemble
    spec: ModelSpec
    plan: Plan
    score: Score
    validated_on: ValidationSource
    history: list[dict[str, Any]]
    unreadable: dict[int, str]  # by input
    held_out_predicted: dict[
        int, Any
    ]  # by input: a class, or the tags' probabilities; it may be empty
    novelty: NoveltyModel | None


class Split(NamedTuple):
    training: np.ndarray  # input indices
    held_out: np.ndarray
    validation: Validation  # over the rows of the feed: `training`, then `held_out`
    validated_on: ValidationSource


def fit_networks(
    mode: TrainingMode,
    labels: Labels,
    settings: Settings,
    store: Store,
    method: type[Method] | None = None,
) -> FitResult:
    """Trains an ensemble, from the checkpoint in `store` if it has one.

    `method` overrides `settings.method`.
    """
    method, auditor = method or get_method(settings.method), labels.auditor
    training, held_out, validation, validated_on = _split_inputs(
        _list_labelled_rows(mode, labels, method), labels, settings, method
    )
    weights, posterior, given = labels.sample_weights, labels.get_posterior(), labels.training
    if labels.teacher:  # A student also trains on the unlabelled samples.
        is_held_out = np.isin(labels.groups, labels.groups[held_out[held_out < len(given)]])
        unlabelled = np.flatnonzero((given < 0) & ~is_held_out)
        offset = len(unlabelled) * bool(len(held_out))
        training = np.r_[training, unlabelled]
        validation = validation._replace(rows=validation.rows + offset)
        given = np.where(given < 0, labels.teacher.posterior.argmax(1), given)
    check_weighting(settings, labels.class_weights, None if weights is None else weights[training])
    defaults = method.get_defaults(settings.mode, len(training), labels.class_count)
    plan = make_plan(settings, defaults, len(training), auditor.noise_rate_ if auditor else 0)
    validation = validation._replace(
        min_k_star=method.get_min_k_star(plan), class_count=labels.class_count
    )
    spec = ModelSpec.from_plan(
        settings, plan, labels.class_count, method.network_count, method.regulariser
    )
    output_count = labels.class_count + method.regressed_width

    def select_training(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values[training])).to(mode.device)

    def build_learner(seed: int) -> NetworkLearner:
        torch.manual_seed(seed)
        learner = mode.create_learner(structs.replace(spec, class_count=output_count))
        if _is_canonical(mode, method):
            _assign_initial_weights(learner.network.classifier, labels.training[training])
        return learner

    task = Task(
        plan,
        labels.class_count,
        select_training(given),
        select_training(labels.trusted),
        None if posterior is None else select_training(posterior),
        None
        if weights is None
        else select_training((weights / weights[training].mean()).astype(np.float32)),
        select_training(labels.teacher.features) if labels.teacher else None,
    )
    assessed = None
    with (
        mode.open_feed(training, held_out, plan) as feed,
        preserve_random_state(),
        torch.enable_grad(),
    ):
        loop = Loop(method(task), build_learner, feed, validation, settings, store)
        loop.run()
        score = validate_networks(loop.learners, feed, validation)
        if posterior is not None and len(held_out) and not isinstance(mode, FrozenMode):
            assessed = assess_held_out(
                loop.learners, feed, validation.rows, posterior[training], labels.groups[training]
            )
    # A copy drops the gradients and any compiled code.
    networks = [copy.deepcopy(learner.network.cpu()) for learner in loop.learners]
    for network in networks if method.regressed_width else ():
        network.truncate_outputs(labels.class_count)
    model, rows = Ensemble(networks, mode.create_scaler()).eval(), np.r_[training, held_out]
    if method.replica and isinstance(mode, FrozenMode):
        resolved = apply_plan(settings, plan)  # or a replica's fewer samples would change it
        _calibrate_model(model, mode, labels, resolved, method.replica)
        if model.prior:  # The reported accuracy is that of the whole model.
            predicted = _predict_scaled(model, mode.features[rows[validation.rows]]).argmax(1)
            score = score._replace(accuracy=float(np.mean(predicted.numpy() == validation.labels)))
            spec = structs.replace(spec, has_prior=True)
    predicted_by_input = {}
    if assessed:
        targets = _get_held_out_targets(labels, held_out)
        scale_logits(model, scale := fit_logit_scale(assessed.logits.softmax(1), targets))
        weighted = (scale * assessed.logits).softmax(1).numpy()
        weighted *= 1 if labels.class_weights is None else labels.class_weights
        predicted_by_input = dict(zip(held_out.tolist(), weighted.argmax(1).tolist(), strict=True))
    if labels.class_weights is not None:
        apply_class_weights(model, labels.class_weights)
    failures = distributed.gather_objects(feed.unreadable)
    unreadable = {int(rows[row]): reason for part in failures for row, reason in part.items()}
    history, novelty = loop.position.history, assessed.novelty if assessed else None
    return FitResult(
        model, spec, plan, score, validated_on, history, unreadable, predicted_by_input, novelty
    )


def _get_held_out_targets(labels: Labels, held_out: np.ndarray) -> np.ndarray:
    """The probabilities of the true classes."""
    if (rows := held_out - len(labels.training)).min() < 0:
        posterior = labels.get_posterior()
        assert posterior is not None
        return np.asarray(posterior[held_out])
    if labels.validation_posterior is None:
        return encode_one_hot(labels.validation[rows], labels.class_count)
    return np.asarray(labels.validation_posterior[rows])


def _is_canonical(mode: TrainingMode, method: type[Method]) -> TypeGuard[FrozenMode]:
    """Whether names of files and classes must not affect the model. Other methods keep the data's
    order, by which their checkpoints store each row's state and their held-out rows."""
    return isinstance(mode, FrozenMode) and method.stage1_targets == "posterior"


def _list_labelled_rows(mode: TrainingMode, labels: Labels, method: type[Method]) -> np.ndarray:
    count = len(labels.training)
    rows = sort_by_content(mode.features) if _is_canonical(mode, method) else np.arange(count)
    rows = rows[rows < count]
    return rows[labels.training[rows] >= 0]


@torch.no_grad()
def _assign_initial_weights(classifier: torch.nn.Linear, labels: np.ndarray) -> None:
    """Gives the classes their random weights in the order of their first appearance in `labels`,
    so that class names do not affect the model."""
    first_rows = np.unique(np.r_[labels, : classifier.out_features], return_index=True)[1]
    for parameter in classifier.parameters():
        parameter.copy_(parameter[torch.from_numpy(first_rows).argsort().argsort()])


def _calibrate_model(
    model: Ensemble, mode: FrozenMode, labels: Labels, settings: Settings, method: type[Method]
) -> None:
    """Adds the prior, and scales the logits. `model` was trained on every sample, so a replica is
    trained without the calibration rows. After one epoch `model` has memorised nothing, and is used
    itself.
    """
    assert labels.auditor is not None
    rows = _list_labelled_rows(mode, labels, method)
    share = min(CALIBRATION_SHARE, MAX_AUDIT_VALIDATION_ROWS / len(rows))
    is_held_out = select_holdout(labels.training[rows], labels.groups[rows], share, settings.seed)
    held_out = rows[is_held_out]
    zero_shot = labels.auditor.get_zero_shot_classifier()
    if not len(held_out):
        model.prior = build_prior(zero_shot) if zero_shot else None
        return
    replica = model
    if settings.epochs != 1:
        training = labels.training.copy()
        training[held_out] = -1
        rest = replace(labels, training=training, class_weights=None, sample_weights=None)
        settings = replace(settings, schedule_scale=1 / (1 - share))  # as many steps as `model`
        with progress.suppress_messages():
            replica = fit_networks(mode, rest, settings, Store(), method).model
    inputs, targets = mode.features[held_out], labels.auditor.posterior_[held_out]
    probabilities = _predict_scaled(replica, inputs)
    if zero_shot:
        logits = probabilities.clamp(min=1e-30).log()
        prior_logits = torch.from_numpy(zero_shot.compute_logits(inputs))
        weight = fit_prior_weight(logits, prior_logits, targets)
        model.prior = build_prior(zero_shot, weight)
        probabilities = (logits + weight * prior_logits).softmax(1)
    scale_logits(model, fit_logit_scale(probabilities, targets))


def _predict_scaled(model: Ensemble, scaled: np.ndarray) -> torch.Tensor:
    head = copy.deepcopy(model)
    head.scaler = torch.nn.Identity()
    with torch.inference_mode():
        probabilities: torch.Tensor = head(torch.from_numpy(scaled))
    return probabilities


def _split_inputs(
    training: np.ndarray, labels: Labels, settings: Settings, method: type[Method]
) -> Split:
    given, no_rows = labels.training[training], training[:0]

    def validate_on_held_out(training: np.ndarray, expected: np.ndarray) -> Validation:
        return Validation(len(training) + np.arange(len(expected)), expected)

    known = np.flatnonzero((labels.validation >= 0) & (labels.validation < labels.class_count))
    if len(known):
        validation = validate_on_held_out(training, labels.validation[known])
        return Split(training, len(labels.training) + known, validation, "val split")
    if labels.auditor and not method.needs_holdout(settings.mode):
        # No epoch is selected, and k* is the smallest k that best fits the corrected labels.
        shuffled = np.random.default_rng(settings.seed).permutation(len(training))
        rows = np.sort(shuffled[:MAX_AUDIT_VALIDATION_ROWS])
        validation = Validation(
            rows, labels.auditor.posterior_[training[rows]].argmax(1), every_epoch=False
        )
        return Split(training, no_rows, validation, "audit")
    is_held = select_holdout(
        given, labels.groups[training], settings.validation_share, settings.seed
    )
    if not is_held.any():
        validation = Validation(np.arange(len(given)), given, every_epoch=False)
        return Split(training, no_rows, validation, "training labels")
    training, held_out = training[~is_held], training[is_held]
    expected = given[is_held] if labels.clean is None else labels.clean[held_out]
    return Split(training, held_out, validate_on_held_out(training, expected), "held-out labels")
