"""A classifier with a regulariser before its last layer, and an ensemble of such classifiers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from coteach.auditing.scaling import Scaling
from coteach.config.spec import ModelSpec
from coteach.models.nested_dropout import NestedDropout, mask_channels

# Kernels are compiled for each shape, so training rounds k up to this and zeroes the surplus.
WIDTH_STEP = 32


class Mask(NamedTuple):
    """Each Nested Dropout layer's count of kept channels; None keeps all. With an integer the
    other channels are never computed, and with a tensor they are zeroed."""

    k: int | Tensor | None = None
    inner_k: int | Tensor | None = None  # VGG's first layer


ALL_CHANNELS = Mask()


class Network(nn.Module):
    """trunk → [VGG's first regulariser] → [Linear → ReLU] → regulariser → Linear.

    On frozen features the trunk is the identity, so the network is only a head.
    """

    def __init__(self, spec: ModelSpec, trunk: nn.Module, width: int) -> None:
        """The attribute names and their order are stored, in state dicts and optimiser states."""
        super().__init__()
        channels, sigma = spec.channels, spec.sigma
        self.trunk = trunk
        self.hidden = nn.Linear(width, channels) if channels else None
        self.classifier = nn.Linear(channels or width, spec.class_count, spec.classifier_bias)
        is_nested = spec.regulariser == "nested"
        regularise_trunk = getattr(trunk, "ends_in_dropout", False)
        self.nested = NestedDropout(channels or width, sigma) if is_nested else None
        self.inner_nested = NestedDropout(width, sigma) if is_nested and regularise_trunk else None
        self.dropout = nn.Dropout(spec.dropout) if spec.regulariser == "dropout" else nn.Identity()
        self.inner_dropout = self.dropout if regularise_trunk else nn.Identity()

    @property
    def k_star(self) -> int:
        return self.nested.k_star if self.nested else self.classifier.in_features

    def truncate_outputs(self, count: int) -> None:
        self.classifier.out_features = count
        for name, parameter in list(self.classifier.named_parameters()):
            setattr(self.classifier, name, nn.Parameter(parameter.detach()[:count].clone()))

    def draw_mask(self, random: np.random.Generator, both: bool = False) -> Mask:
        """Sample one step's mask. Of two Nested Dropout layers, a random one is masked, unless
        `both` is True."""
        if self.nested is None:
            return ALL_CHANNELS
        k = _draw_k(self.nested, random)
        if self.inner_nested is None:
            return Mask(k)
        inner_k = _draw_k(self.inner_nested, random)
        if both:
            return Mask(k, inner_k)
        masks_last = random.random() < 0.5
        if isinstance(masks_last, Tensor):
            all_inner = self.inner_nested.channels
            return Mask(
                torch.where(masks_last, k, self.nested.channels),
                torch.where(masks_last, all_inner, inner_k),
            )
        return Mask(k) if masks_last else Mask(None, inner_k)

    def compute_features(
        self, inputs: Tensor, width: int | None = None, inner_k: int | Tensor | None = None
    ) -> Tensor:
        """Compute only the first `width` channels of the classifier's input."""
        features: Tensor = self.inner_dropout(self.trunk(inputs))
        if self.inner_nested is not None and inner_k is not None:
            features = self.inner_nested(features, inner_k)
        if self.hidden is None:
            return features[:, :width]
        return linear(features, self.hidden.weight[:width], self.hidden.bias[:width]).relu()

    def forward(self, inputs: Tensor, mask: Mask = ALL_CHANNELS) -> Tensor:
        k, inner_k = mask
        width = None if isinstance(k, Tensor) else k
        if self.training and width is not None:
            width = math.ceil(width / WIDTH_STEP) * WIDTH_STEP
        features = self.dropout(self.compute_features(inputs, width, inner_k))
        if k is not None and (width is None or width != k):
            features = mask_channels(features, k)
        return linear(features, self.classifier.weight[:, :width], self.classifier.bias)


def _draw_k(layer: NestedDropout, random: np.random.Generator) -> int | Tensor:
    uniform = random.random()  # a tensor, in a static step
    return layer.draw_on_device(uniform) if isinstance(uniform, Tensor) else layer.draw(uniform)


def build_linear(weights: np.ndarray, intercept: np.ndarray) -> nn.Linear:
    """`weights` is (inputs, outputs)."""
    layer = nn.utils.skip_init(nn.Linear, *weights.shape)
    layer.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(intercept)})
    return cast(nn.Linear, layer)


class Scaler(nn.Module):
    """Applies the audit's feature `Scaling`. As a layer, it is saved with the model."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(scaling.mean))
        self.register_buffer("deviation", torch.tensor(scaling.deviation))
        self.clip_bound, self.measured_width = scaling.clip_bound, scaling.measured_width

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features - self.mean) / self.deviation
        if self.clip_bound:
            return scaled.clamp(-self.clip_bound, self.clip_bound)
        measured = scaled[:, : self.measured_width]
        return scaled / (measured.square().mean(1, keepdim=True) + 1e-12).sqrt()


class Ensemble(nn.Module):
    """Computes class probabilities from the mean of the networks' logits at their shared k*."""

    def __init__(
        self, networks: Sequence[Network], scaler: Scaler | None = None, has_tags: bool = False
    ) -> None:
        super().__init__()
        self.scaler = scaler or nn.Identity()
        self.networks = nn.ModuleList(networks)
        self.k_star = networks[0].k_star
        self.prior: nn.Linear | None = None  # from the class names, or the audit of tags
        self.activation: nn.Module = nn.Sigmoid() if has_tags else nn.Softmax(1)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.scaler(inputs)
        logits = torch.stack([network(inputs, Mask(self.k_star)) for network in self.networks])
        return cast(
            Tensor, self.activation(logits.mean(0) + (self.prior(inputs) if self.prior else 0))
        )
