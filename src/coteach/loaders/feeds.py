"""Batches for the loop, and the feeds of cached features and tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from coteach.auditing.matrix import Matrix
from coteach.auditing.scaling import MIN_EMBEDDING_WIDTH
from coteach.distributed.ranks import Inputs

FEATURE_JITTER = 0.5  # of each feature's standard deviation
MIN_ROWS_FOR_BASE_JITTER = 3000  # Fewer samples get more jitter, up to about twice as much.


class Batch(NamedTuple):
    rows: np.ndarray
    views: Sequence[Inputs]


class Feed(Protocol):
    unreadable: dict[int, str]
    evaluation_batch: int

    def iterate_batches(
        self, batch_indices: Sequence[np.ndarray], views: int = 0, seed: int = 0
    ) -> Iterator[Batch]:
        """Yields `views` augmentations of each batch, or one unaugmented view if it is 0."""


class FeatureFeed:
    evaluation_batch = 8192

    def __init__(self, features: Matrix, rows: np.ndarray, jitter: float) -> None:
        """The feed's rows are those `rows` of `features`."""
        self.features, self.rows = features, rows
        self.unreadable: dict[int, str] = {}
        self._jitter = torch.empty(0)
        self._strength = jitter * min(2.2, max(1, (MIN_ROWS_FOR_BASE_JITTER / len(rows)) ** 0.5))
        if features.shape[1] < MIN_EMBEDDING_WIDTH:  # A few columns have no redundancy.
            self._strength = jitter * features.shape[1] / MIN_EMBEDDING_WIDTH

    def iterate_batches(
        self, batch_indices: Sequence[np.ndarray], views: int = 0, seed: int = 0
    ) -> Iterator[Batch]:
        random = np.random.default_rng(seed)
        for rows in batch_indices:
            features = torch.from_numpy(self.features[self.rows[rows]])
            yield Batch(
                rows, [self._add_jitter(features, random) for _ in range(views)] or [features]
            )

    def _add_jitter(self, features: Tensor, random: np.random.Generator) -> Tensor:
        """Adds a random slice of a fixed noise buffer, since sampling costs more than a step."""
        size, max_offset = features.numel(), 2**20
        if len(self._jitter) < size + max_offset:
            noise = np.random.default_rng(0).standard_normal(size + max_offset, np.float32)
            self._jitter = torch.from_numpy(self._strength * noise)
        start = int(random.integers(max_offset))
        return features + self._jitter[start : start + size].view_as(features)


class TokenFeed:
    """Cached tokens, which stay in float16 on the host. They are not augmented."""

    evaluation_batch = 32

    def __init__(self, tokens: np.ndarray, device: torch.device) -> None:
        self.tokens, self.device = tokens, device
        self.unreadable: dict[int, str] = {}

    def iterate_batches(
        self, batch_indices: Sequence[np.ndarray], views: int = 0, seed: int = 0
    ) -> Iterator[Batch]:
        for rows in batch_indices:
            tokens = torch.from_numpy(self.tokens[rows]).to(self.device).float()
            yield Batch(rows, [tokens] * max(views, 1))
