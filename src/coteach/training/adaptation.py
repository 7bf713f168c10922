"""Trains two copies of a backbone's upper blocks on cached tokens, each on half of the images."""

from typing import NamedTuple

import numpy as np
import torch

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.folds import assign_folds
from coteach.config.plan import DefaultHyperparameters, make_plan
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.loaders.feeds import TokenFeed
from coteach.methods.base import Task
from coteach.methods.cross_fitted import CrossFitted
from coteach.models.adaptation import UpperBlocks
from coteach.models.hardware import (
    choose_precision,
    get_torch_device,
    preserve_random_state,
    translate_memory_errors,
)
from coteach.models.network import Network
from coteach.models.trunk import Backbone
from coteach.training.learner import NetworkLearner
from coteach.training.loop import Loop
from coteach.training.store import Store
from coteach.training.validation import Validation, map_batches

DEFAULTS = DefaultHyperparameters(
    channels=0, batch_size=16, epochs=3, min_steps=0, weight_decay=0.05, adamw_rate=3e-3
)
BLOCK_RATE = 0.13  # as a multiple of the classifier's


class AdaptedBlocks(NamedTuple):
    weights: dict[str, np.ndarray]  # of both copies, in float16
    held_out: np.ndarray  # each row's features, from the copy that did not train on it


@translate_memory_errors()
def adapt_blocks(
    backbone: Backbone,
    tokens: np.ndarray,
    labels: np.ndarray,
    auditor: LabelAuditor,
    runtime: Runtime,
) -> AdaptedBlocks | None:
    """`labels` index `auditor.classes_`. Returns None if a half is smaller than a batch."""
    folds, posterior = assign_folds(labels, auditor.groups_, 2, 0), auditor.posterior_
    half_size, class_count = int(np.bincount(folds, minlength=2).min()), posterior.shape[1]
    if half_size < DEFAULTS.batch_size:
        return None
    device = get_torch_device(runtime)
    precision, width = choose_precision(runtime.precision, device), UpperBlocks(backbone).width
    settings = Settings(sigma=width, backbone_rate=BLOCK_RATE)
    plan = make_plan(settings, DEFAULTS, half_size, auditor.noise_rate_)
    spec = ModelSpec.from_plan(settings, plan, class_count, 2, CrossFitted.regulariser)

    def build_learner(_: int) -> NetworkLearner:
        torch.manual_seed(0)  # With one initial classifier, the copies' channels correspond.
        network = Network(spec, UpperBlocks(backbone), width)
        return NetworkLearner(network, device, precision)

    arrays = labels, np.zeros(len(labels), bool), posterior
    task = Task(plan, class_count, *(torch.from_numpy(array).to(device) for array in arrays))
    validation = Validation(np.arange(1), labels[:1], every_epoch=False)  # No k* is used.
    method, feed = CrossFitted(task, folds), TokenFeed(tokens, device)
    with preserve_random_state(), torch.enable_grad():
        loop = Loop(method, build_learner, feed, validation, settings, Store())
        loop.run()
    held_out = np.empty((len(labels), width), np.float16)
    for learner, rows in zip(loop.learners, method.halves[::-1], strict=True):
        held_out[rows] = map_batches(learner.compute_features, feed, rows).cpu().numpy()
    copies = torch.nn.ModuleList(learner.network.trunk for learner in loop.learners).cpu().half()
    return AdaptedBlocks({name: v.numpy() for name, v in copies.state_dict().items()}, held_out)
