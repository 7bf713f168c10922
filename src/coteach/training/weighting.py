"""Class weights and sample weights, as in scikit-learn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from coteach.config.settings import DISTILL, Settings
from coteach.errors import CoteachError, format_parameter
from coteach.models.network import Ensemble


def check_weighting(
    settings: Settings, class_weights: Any, sample_weights: np.ndarray | None
) -> None:
    if class_weights is not None and not settings.classifier_bias:
        raise CoteachError(
            f"{format_parameter('class_weight')} needs {format_parameter('classifier_bias', True)}"
        )
    if sample_weights is not None and settings.method not in {"auto", DISTILL}:
        raise CoteachError(f"sample weights need the method auto, not {settings.method}")
    if sample_weights is not None and not sample_weights.any():
        raise CoteachError("the sample weights are all zero")


def apply_class_weights(model: Ensemble, weights: Sequence[float] | np.ndarray) -> None:
    """Multiplying each class's probability by its weight gives the minimiser of the weighted loss,
    under any method, and without upweighting the wrong labels of a costly class."""
    offsets = torch.tensor([math.log(max(weight, 1e-12)) for weight in weights])
    with torch.no_grad():
        for network in model.networks:
            network.get_parameter("classifier.bias").add_(offsets)
