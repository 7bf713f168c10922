"""Temperature scaling (Guo et al., 2017), against soft targets."""

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from coteach.models.network import Ensemble

SCALE_BOUNDS = 0.1, 10


def fit_logit_scale(probabilities: Tensor, targets: np.ndarray) -> float:
    """Returns the inverse temperature at which the mean confidence equals the expected accuracy.
    Minimising cross-entropy would be underconfident, because a few targets are still wrong."""
    logits = probabilities.double().clamp(min=1e-30).log()
    p_correct = targets[np.arange(len(targets)), logits.argmax(1).numpy()]
    accuracy = (p_correct.sum(dtype=float) + 0.5) / (len(targets) + 1)

    def compute_gap(scale: float) -> float:
        return abs(float((scale * logits).softmax(1).amax(1).mean()) - accuracy)

    return float(optimize.minimize_scalar(compute_gap, bounds=SCALE_BOUNDS).x)


def scale_logits(model: Ensemble, scale: float) -> None:
    with torch.no_grad():
        layers = [network.get_submodule("classifier") for network in model.networks]
        for layer in filter(None, [*layers, model.prior]):
            for parameter in layer.parameters():
                parameter.mul_(scale)
