"""Trains networks on several tags for each image, and sets each tag's threshold."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from msgspec import structs

from coteach import distributed
from coteach.auditing.folds import select_holdout
from coteach.auditing.tags.auditor import MultiLabelAuditor
from coteach.config.plan import make_plan
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.methods.base import Task
from coteach.methods.tags import get_tag_method
from coteach.models.hardware import preserve_random_state
from coteach.models.network import Ensemble, build_linear
from coteach.training.fit import MAX_AUDIT_VALIDATION_ROWS, FitResult, TeacherTargets
from coteach.training.held_out import assess_held_out
from coteach.training.learner import NetworkLearner
from coteach.training.loop import Loop
from coteach.training.modes import TrainingMode
from coteach.training.store import Store
from coteach.training.temperature import scale_logits
from coteach.training.validation import Validation, validate_networks

THRESHOLDS = np.linspace(0.05, 0.95, 19)
LINEAR_SHARE = 0.75  # of the logits. On weak features the heads alone fit the tags' noise.
PRIOR_COUNT = 20  # With this many held-out images of a tag, its threshold is half its own.


@dataclass(frozen=True)
class TagLabels:
    """The first three are (training samples, tags)."""

    training: np.ndarray  # 1, 0, or −1 for unknown
    trusted: np.ndarray
    groups: np.ndarray
    posterior: np.ndarray
    sample_weights: np.ndarray | None = None
    teacher: TeacherTargets | None = None
    auditor: MultiLabelAuditor | None = None  # whose linear model joins the heads of `auto`

    def get_posterior(self) -> np.ndarray:
        return self.teacher.posterior if self.teacher else self.posterior

    def append_unlabelled(self, count: int) -> Self:
        weights, rows = self.sample_weights, [(0, count), (0, 0)]
        return replace(
            self,
            training=np.pad(self.training, rows, constant_values=-1),
            groups=np.r_[self.groups, self.groups.max() + 1 + np.arange(count)],
            trusted=np.pad(self.trusted, rows),
            sample_weights=None if weights is None else np.pad(weights, (0, count), "mean"),
        )

    def fit_networks(self, mode: TrainingMode, settings: Settings, store: Store) -> FitResult:
        """Some images are held out, to select k* and the thresholds on the audit's posterior."""
        method, posterior = get_tag_method(settings.method), self.get_posterior()
        training, held_out = self._split_rows(settings)
        tag_count, weights = posterior.shape[1], self.sample_weights
        defaults = method.get_defaults(settings.mode, len(training), tag_count)
        plan = make_plan(settings, defaults, len(training), 0)
        spec = ModelSpec.from_plan(
            settings, plan, tag_count, method.network_count, method.regulariser
        )
        scored = held_out if len(held_out) else training
        rows = len(training) * bool(len(held_out)) + np.arange(len(scored))
        validation = Validation(
            rows,
            posterior[scored] > 0.5,
            bool(len(held_out)),
            method.get_min_k_star(plan),
            tag_count,
        )

        def select_training(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values[training]).to(mode.device)

        def build_learner(seed: int) -> NetworkLearner:
            torch.manual_seed(seed)
            learner = mode.create_learner(
                structs.replace(spec, class_count=tag_count + method.regressed_width)
            )
            if (bias := learner.network.classifier.bias) is not None:  # Most tags are rare.
                bias.data[:tag_count] = torch.from_numpy(posterior.mean(0)).logit(1e-4)
            return learner

        task = Task(
            plan,
            tag_count,
            select_training(self.training),
            select_training(self.trusted),
            select_training(posterior),
            None if weights is None else select_training(weights / weights[training].mean()),
            select_training(self.teacher.features) if self.teacher else None,
        )
        with (
            mode.open_feed(training, held_out, plan) as feed,
            preserve_random_state(),
            torch.enable_grad(),
        ):
            loop = Loop(method(task), build_learner, feed, validation, settings, store)
            loop.run()
            score = validate_networks(loop.learners, feed, validation)
            logits, novelty = assess_held_out(
                loop.learners,
                feed,
                rows,
                posterior[training],
                self.groups[training],
                settings.finetune,
            )
        networks = [copy.deepcopy(learner.network.cpu()) for learner in loop.learners]
        for network in networks:
            network.truncate_outputs(tag_count)
        model = Ensemble(networks, mode.create_scaler(), has_tags=True).eval()
        if self.auditor and settings.method == "auto" and not settings.finetune:
            _add_linear_model(model, self.auditor)
            linear_logits = torch.from_numpy(self.auditor.scores_.probabilities[scored]).logit(1e-6)
            logits = logits.lerp(linear_logits.to(logits), LINEAR_SHARE)
            spec = structs.replace(spec, has_prior=True)
        probabilities, inputs = logits.sigmoid().numpy(), np.r_[training, held_out]
        failures = distributed.gather_objects(feed.unreadable)
        return FitResult(
            model,
            structs.replace(spec, thresholds=choose_thresholds(probabilities, posterior[scored])),
            plan,
            score,
            "held-out labels" if len(held_out) else "audit",
            loop.position.history,
            {int(inputs[row]): reason for part in failures for row, reason in part.items()},
            dict(zip(held_out.tolist(), probabilities, strict=False)),
            novelty,
        )

    def _split_rows(self, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Only a student trains on the images of which no tag is known."""
        is_given, rows = self.training > 0, np.flatnonzero((self.training >= 0).any(1))
        rarest = (is_given / is_given.sum(0).clip(1)).argmax(1)
        share = min(settings.validation_share, MAX_AUDIT_VALIDATION_ROWS / len(rows))
        held_out = rows[select_holdout(rarest[rows], self.groups[rows], share, settings.seed)]
        rows = np.arange(len(is_given)) if self.teacher else rows
        return rows[~np.isin(self.groups[rows], self.groups[held_out])], held_out


def _add_linear_model(model: Ensemble, auditor: MultiLabelAuditor) -> None:
    scale_logits(model, 1 - LINEAR_SHARE)
    linear = auditor.build_linear_model()
    model.prior = build_linear(LINEAR_SHARE * linear.weights, LINEAR_SHARE * linear.intercept)


def choose_thresholds(probabilities: np.ndarray, posterior: np.ndarray) -> tuple[float, ...]:
    """Each tag's threshold of the best expected F1, shrunk towards the best for all tags."""
    counts = np.array(
        [
            [((p := probabilities >= t) * posterior).sum(0), p.sum(0) + posterior.sum(0)]
            for t in THRESHOLDS
        ]
    )  # (thresholds, 2, tags)
    tie_breakers = -1e-6 * np.abs(THRESHOLDS - 0.5)

    def find_best(values: np.ndarray) -> np.ndarray:
        return THRESHOLDS[(values[:, 0] / (values[:, 1] + 1e-9) + tie_breakers[:, None]).argmax(0)]

    shares = posterior.sum(0) / (posterior.sum(0) + PRIOR_COUNT)
    thresholds = shares * find_best(counts) + (1 - shares) * find_best(counts.sum(2, keepdims=True))
    return tuple(thresholds.round(4).tolist())
