"""A frozen backbone as a PyTorch module, for a GPU and for `Run.module`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from coteach.config.readouts import TOKENS
from coteach.features.adapter import Adapter
from coteach.features.conversion import GraphRequest
from coteach.features.resizing import build_filter
from coteach.models.adaptation import AdaptedBackbone


class FeatureModule(NamedTuple):
    module: nn.Module  # from pixels to features
    width: int
    measured_width: int  # as in `Scaling`


class Resizing(nn.Module):
    """The equivalent of `prepend_resizing`."""

    filter: Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.register_buffer("filter", torch.from_numpy(build_filter(input_size, output_size)))

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            planes = self.filter.mT @ pixels.permute(0, 3, 1, 2).float() @ self.filter
        return planes.round().clamp(0, 255).permute(0, 2, 3, 1)


def load_module(
    request: GraphRequest, input_size: int, readouts: Sequence[str], adapter: Adapter | None = None
) -> FeatureModule:
    backbone = request.load_module((*readouts, TOKENS) if adapter else readouts)
    adapted = AdaptedBackbone(backbone, adapter.weights) if adapter else backbone
    module: nn.Module = adapted
    if input_size != backbone.size:
        module = nn.Sequential(Resizing(input_size, backbone.size), adapted)
    return FeatureModule(module.eval(), adapted.width, backbone.frozen_width)
