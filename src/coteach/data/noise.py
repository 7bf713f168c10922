"""Synthetic label noise."""

from collections.abc import Sequence

import numpy as np

from coteach.config.validation import parse_noise
from coteach.data.dataset import UNLABELLED

SEED_NAMESPACE = b"noise"  # Changing it changes every seeded result.
_CIFAR10_LOOKALIKES = {
    "truck": "automobile",
    "bird": "airplane",
    "deer": "horse",
    "cat": "dog",
    "dog": "cat",
}


def inject_noise(labels: np.ndarray, classes: Sequence[str], spec: str, seed: int) -> np.ndarray:
    """Symmetric noise flips a label to any other class. Asymmetric noise flips it to a similar
    class for CIFAR-10, and to the next class for other data."""
    kind, rate = parse_noise(spec)
    random = np.random.default_rng([seed, *SEED_NAMESPACE])
    count = len(classes)
    if kind == "symmetric":
        moved = (labels + random.integers(1, count, len(labels))) % count
    elif {*_CIFAR10_LOOKALIKES, *_CIFAR10_LOOKALIKES.values()} <= set(classes):
        moved = np.array([classes.index(_CIFAR10_LOOKALIKES.get(c, c)) for c in classes])[labels]
    else:
        moved = (labels + 1) % count
    return np.where((random.random(len(labels)) < rate) & (labels != UNLABELLED), moved, labels)
