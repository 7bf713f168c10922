"""A feature matrix that is scaled as its rows are read, so that no second copy is stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_STORED_CELLS = 2**26  # Up to 256 MB, the scaled matrix is stored.


@dataclass(frozen=True)
class LazyMatrix:
    parts: Sequence[np.ndarray]  # concatenated by row; they may be memory-mapped
    transform: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.parts[0].shape[1]

    def __getitem__(self, index: Any) -> np.ndarray:
        """`index` is a slice, or non-negative row indices of any shape."""
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        flat, start = rows.ravel(), 0
        values = self.parts[0][flat.clip(max=len(self.parts[0]) - 1)]
        for previous, part in zip(self.parts, self.parts[1:], strict=False):
            start += len(previous)
            is_inside = (flat >= start) & (flat < start + len(part))
            values[is_inside] = part[flat[is_inside] - start]
        return self.transform(values).reshape(*rows.shape, self.shape[1])


type Matrix = np.ndarray | LazyMatrix


def build_matrix(
    parts: Sequence[np.ndarray], transform: Callable[[np.ndarray], np.ndarray]
) -> Matrix:
    matrix = LazyMatrix([part for part in parts if len(part)], transform)
    return matrix if len(matrix) * matrix.shape[1] > MAX_STORED_CELLS else matrix[:]
