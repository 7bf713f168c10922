"""A cascade's features as a PyTorch module."""

import torch
from torch import Tensor, nn

from coteach.features.cascade.model import Cascade
from coteach.features.modules import FeatureModule
from coteach.models.network import build_linear


class CascadeBackbone(nn.Module):
    def __init__(self, small: nn.Module, large: nn.Module, cascade: Cascade) -> None:
        super().__init__()
        self.small, self.large, self.gate = small, large, cascade.gate
        if cascade.gate and cascade.imputation:
            self.classifier = build_linear(*cascade.gate.classifier)
            self.imputation = build_linear(*cascade.imputation)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.small(pixels).half().float()  # as the cache stores them
        if not self.gate:
            return torch.cat([features, self.large(pixels).float()], 1)
        with torch.autocast(pixels.device.type, enabled=False):
            top, appended = self.classifier(features).topk(2).values, self.imputation(features)
        is_uncertain = top[:, 0] - top[:, 1] < self.gate.min_margin
        if torch.compiler.is_exporting():  # A program's shapes cannot depend on the data.
            appended = torch.where(is_uncertain[:, None], self.large(pixels), appended)
        elif is_uncertain.any():
            appended[is_uncertain] = self.large(pixels[is_uncertain]).float()
        return torch.cat([features, appended], 1)


def join_modules(small: FeatureModule, large: FeatureModule, cascade: Cascade) -> FeatureModule:
    module = CascadeBackbone(small.module, large.module, cascade).eval()
    return FeatureModule(module, small.width + large.width, small.measured_width)
