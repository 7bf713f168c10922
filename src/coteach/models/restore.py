"""Rebuilds a stored model as a PyTorch module."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from coteach.auditing.scaling import Scaling
from coteach.config.spec import ModelSpec
from coteach.errors import CoteachError
from coteach.models.backbones import load_backbone
from coteach.models.network import Ensemble, Network, Scaler, build_linear


def restore_fine_tuned(
    spec: ModelSpec, architecture: str, image_size: int, k_star: int, weights_path: Path
) -> Ensemble:
    with torch.random.fork_rng([]):
        indices = range(spec.network_count)
        trunks = [load_backbone(architecture, image_size, pretrained=False) for _ in indices]
        ensemble = Ensemble(
            [Network(spec, trunk, trunk.width) for trunk in trunks], None, bool(spec.thresholds)
        )
    return _load_weights(ensemble, k_star, weights_path)


def restore_heads(
    spec: ModelSpec, width: int, measured_width: int | None, k_star: int, weights_path: Path
) -> Ensemble:
    """A frozen model stores only its heads."""
    ones = np.ones(width, np.float32)
    with torch.random.fork_rng([]):
        heads = [Network(spec, nn.Identity(), width) for _ in range(spec.network_count)]
    ensemble = Ensemble(heads, Scaler(Scaling(ones, ones, measured_width)), bool(spec.thresholds))
    if spec.has_prior:
        ensemble.prior = build_linear(
            np.zeros((width, spec.class_count)), np.zeros(spec.class_count)
        )
    return _load_weights(ensemble, k_star, weights_path)


def _load_weights(ensemble: Ensemble, k_star: int, weights_path: Path) -> Ensemble:
    try:
        ensemble.load_state_dict(safetensors.torch.load_file(weights_path))
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise CoteachError(f"{weights_path} is damaged or missing") from error
    ensemble.k_star = k_star
    return ensemble.eval()


class WithFeatures(nn.Module):
    """Concatenates a model's class probabilities and the features that its outlier model takes:
    a frozen model's scaled ones, or those of the first fine-tuned trunk."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        is_frozen, outputs = not isinstance(self.model, Ensemble), list[torch.Tensor]()
        layer = self.model.get_submodule("1.scaler" if is_frozen else "networks.0.trunk")
        with layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
            probabilities = self.model(pixels)
        return torch.cat([probabilities.float(), outputs[0].float()], 1)
