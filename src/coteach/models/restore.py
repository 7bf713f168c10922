"""Rebuilds a stored model as a PyTorch module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import nn

from coteach.auditing.cascade import Cascade
from coteach.auditing.scaling import Scaling
from coteach.config.readouts import TOKENS
from coteach.config.spec import ModelSpec
from coteach.errors import CoteachError
from coteach.models.adaptation import AdaptedBackbone
from coteach.models.backbones import load_backbone, load_inference_backbone
from coteach.models.cascade import CascadeBackbone
from coteach.models.network import Ensemble, Network, Scaler


class BackboneSpec(NamedTuple):
    architecture: str
    image_size: int
    readouts: Sequence[str]
    cascade: Cascade | None = None
    adapter_weights: Mapping[str, np.ndarray] | None = None


def restore_model(
    spec: ModelSpec, backbone_spec: BackboneSpec, k_star: int, weights_path: Path
) -> nn.Module:
    """Return the model in evaluation mode. A frozen model stores only its heads, so its backbone
    is loaded by name."""
    architecture, image_size, readouts, cascade, adapter_weights = backbone_spec
    indices = range(spec.network_count)
    with torch.random.fork_rng([]):
        if spec.mode == "finetune":
            trunks = [load_backbone(architecture, image_size, pretrained=False) for _ in indices]
            ensemble = Ensemble([Network(spec, trunk, trunk.width) for trunk in trunks])
            model: nn.Module = ensemble
        else:
            names = (*readouts, TOKENS) if adapter_weights else readouts
            frozen = load_inference_backbone(architecture, image_size, spec.pretrained, names)
            small = AdaptedBackbone(frozen, adapter_weights) if adapter_weights else frozen
            backbone: nn.Module = small
            width, measured_width = small.width, frozen.frozen_width
            if cascade:
                large = load_inference_backbone(cascade.backbone, image_size, spec.pretrained)
                backbone, width = CascadeBackbone(small, large, cascade), width + large.width
            ones = np.ones(width, np.float32)
            scaler = Scaler(Scaling(ones, ones, measured_width))
            heads = [Network(spec, nn.Identity(), width) for _ in indices]
            ensemble = Ensemble(heads, scaler)
            model = nn.Sequential(backbone, ensemble)
    try:
        ensemble.load_state_dict(safetensors.torch.load_file(weights_path))
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise CoteachError(f"{weights_path} is damaged or missing") from error
    ensemble.k_star = k_star
    return model.eval()


class WithFeatures(nn.Module):
    """Concatenates a frozen model's class probabilities and its scaled features."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self.ensemble = model.children()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.backbone(pixels)
        scaled = self.ensemble.get_submodule("scaler")(features)
        return torch.cat([self.ensemble(features).float(), scaled.float()], 1)
