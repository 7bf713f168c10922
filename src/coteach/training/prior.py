"""The class names as a prior of the heads: their zero-shot logits are added to the heads' own."""

import numpy as np
import torch
from scipy import optimize
from torch import Tensor, nn

from coteach.auditing.zero_shot import ZeroShot
from coteach.models.network import build_linear

# Beside a head, on sets of a few hundred images. It counts for as much as `PRIOR_ROW_COUNT` rows.
DEFAULT_WEIGHT, PRIOR_ROW_COUNT = 0.75, 20


def build_prior(classifier: ZeroShot, weight: float = DEFAULT_WEIGHT) -> nn.Linear:
    return build_linear(weight * classifier.weights, weight * classifier.intercept)


def fit_prior_weight(logits: Tensor, prior_logits: Tensor, targets: np.ndarray) -> float:
    """Returns the weight of `prior_logits` that best predicts the held-out, soft `targets`."""
    expected = torch.from_numpy(np.ascontiguousarray(targets)).double()

    def compute_loss(parameters: np.ndarray) -> float:
        scale, weight = parameters.tolist()
        joined = scale * (logits.double() + weight * prior_logits.double())
        loss = torch.nn.functional.cross_entropy(joined, expected, reduction="sum")
        return float(loss) + float(PRIOR_ROW_COUNT * (weight - DEFAULT_WEIGHT) ** 2)

    return float(
        optimize.minimize(compute_loss, [1, DEFAULT_WEIGHT], bounds=[(0.1, 10), (0, 3)]).x[1]
    )
