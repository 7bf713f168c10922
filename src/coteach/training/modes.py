"""The two modes of training: heads on frozen features, and whole networks on images."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import nn

from coteach.auditing.matrix import Matrix
from coteach.auditing.scaling import Scaling
from coteach.config.plan import Plan, get_or_default
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.data.images import Preprocessing, ValueRanges
from coteach.data.sources import Source
from coteach.loaders.feeds import FEATURE_JITTER, FeatureFeed, Feed
from coteach.loaders.image_feed import ImageFeed
from coteach.loaders.loader import ImageLoader
from coteach.models.hardware import autotune_convolutions, choose_precision, get_torch_device
from coteach.models.network import Network, Scaler
from coteach.training.learner import NetworkLearner


class TrainingMode(Protocol):
    """Its inputs are the training samples, followed by any validation samples."""

    @property
    def device(self) -> torch.device: ...

    def create_scaler(self) -> Scaler | None: ...

    def open_feed(
        self, training: np.ndarray, validation: np.ndarray, plan: Plan
    ) -> AbstractContextManager[Feed]:
        """A feed whose rows are `training`, then `validation`."""

    def create_learner(self, spec: ModelSpec) -> NetworkLearner: ...


@dataclass(frozen=True)
class FrozenMode:
    features: Matrix  # already scaled
    scaling: Scaling
    precision: str = "auto"  # Heads train in the CPU's native precision, unless this is float32.
    jitter: float = FEATURE_JITTER
    # A head's step is a few small products, so on a GPU kernel launches would dominate.
    device = torch.device("cpu")

    def create_scaler(self) -> Scaler:
        return Scaler(self.scaling)

    @contextlib.contextmanager
    def open_feed(self, training: np.ndarray, validation: np.ndarray, plan: Plan) -> Iterator[Feed]:
        yield FeatureFeed(self.features, np.concatenate([training, validation]), self.jitter)

    def create_learner(self, spec: ModelSpec) -> NetworkLearner:
        network = Network(spec, nn.Identity(), self.features.shape[1])
        precision = choose_precision(
            "float32" if self.precision == "float32" else "auto", self.device
        )
        return NetworkLearner(network, self.device, precision)


class FineTuneMode:
    def __init__(
        self,
        sources: Sequence[Source],
        settings: Settings,
        runtime: Runtime,
        value_ranges: ValueRanges = (),
    ) -> None:
        from coteach.models.backbones import get_default_image_size

        self.sources, self.settings = sources, settings
        self.backbone, size = settings.get_backbone_and_size()
        self.preprocessing = Preprocessing(
            size or get_default_image_size(self.backbone), settings.short_edge, value_ranges
        )
        self.device = get_torch_device(runtime)
        self.precision = choose_precision(runtime.precision, self.device)

    def create_scaler(self) -> None:
        return None

    @contextlib.contextmanager
    def open_feed(self, training: np.ndarray, validation: np.ndarray, plan: Plan) -> Iterator[Feed]:
        default_padding = 0 if self.preprocessing.short_edge else self.preprocessing.size // 16
        rows, settings = np.concatenate([training, validation]), self.settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(autotune_convolutions())
            if settings.compile:  # `StepRunner` enables it for full batches.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield ImageFeed(
                [self.sources[row] for row in rows],
                np.split(np.arange(len(rows)), [len(training)]),
                stack.enter_context(ImageLoader(self.preprocessing, self.device, len(rows))),
                settings.flip,
                get_or_default(settings.pad, default_padding),
                plan.batch_size,
            )

    def create_learner(self, spec: ModelSpec) -> NetworkLearner:
        from coteach.models.backbones import load_backbone

        trunk = load_backbone(self.backbone, self.preprocessing.size, spec.pretrained)
        if self.settings.compile:
            trunk.compile(dynamic=False)
        network = Network(spec, trunk, trunk.width)
        return NetworkLearner(network, self.device, self.precision)
