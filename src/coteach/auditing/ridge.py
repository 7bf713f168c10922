"""Ridge regression that predicts each row without the labels of its group.

It is linear in its targets, so leaving a group out is closed-form, and a refit costs two matrix
products. No random folds are drawn, and every prediction has all the other groups to learn from.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from coteach.auditing.arrays import compute_similarity, invert_factor, list_blocks, map_parallel
from coteach.auditing.folds import FOLD_COUNT
from coteach.auditing.matrix import Matrix

MAX_CACHED_CELLS = 2**27  # Beyond 512 MB, blocks of the kernel are computed again on each pass.
MAX_SMALL_GROUP = 128  # Larger groups are left out by the fold, since their cost is quadratic.
MAX_INFLATION_CELLS = 2**23  # The limit is lower where there are many rows.
CHUNK_ROWS = 8192


@dataclass(frozen=True)
class Basis:
    """A feature map: the centred Gaussian kernel with `landmarks` (Nyström), or with no landmarks
    the centred features themselves."""

    landmarks: np.ndarray | None
    centre: np.ndarray

    def transform(self, features: np.ndarray, has_intercept: bool = False) -> np.ndarray:
        """With `has_intercept`, a column of ones follows."""
        landmarks = self.landmarks
        width = features.shape[1] if landmarks is None else len(landmarks)
        result = np.empty((len(features), width + has_intercept), np.float32)
        result[:, width:] = 1
        if landmarks is None:
            np.subtract(features, self.centre, out=result[:, :width])
            return result

        def fill_block(block: slice) -> None:
            np.subtract(
                compute_kernel(features[block], landmarks), self.centre, out=result[block, :width]
            )

        map_parallel(fill_block, list_blocks(len(features)))
        return result

    def project(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        chunks = np.array_split(features, 1 + len(features) // CHUNK_ROWS)
        return np.concatenate([self.transform(chunk) @ weights for chunk in chunks])


class Chunk(NamedTuple):
    rows: np.ndarray
    fold: int  # of large groups; FOLD_COUNT for small ones


class HeldOutRidge:
    """Ridge regression with leave-group-out predictions. Rows whose group is −1 are not fitted.

    It has an intercept, although inputs and targets are centred. Without one, a left-out group's
    input would be minus the sum of the others', so that a close fit would predict its own target.
    """

    def __init__(
        self, features: Matrix, groups: np.ndarray, landmarks: np.ndarray | None, penalty: float
    ) -> None:
        self.features, self.is_fitted = features, groups >= 0
        self.chunks, self._cache = list(_split_into_chunks(groups)), list[np.ndarray]()
        sample = features[np.flatnonzero(self.is_fitted)[:: 1 + len(features) // CHUNK_ROWS]]
        self.basis = Basis(landmarks, Basis(landmarks, np.zeros((), "f")).transform(sample).mean(0))
        grams: dict[int, np.ndarray] = {}
        for chunk, inputs in self._iterate_inputs():
            grams[chunk.fold] = (inputs.T @ inputs).astype(float) + grams.get(chunk.fold, 0)
        total = np.sum(list(grams.values()), 0)
        identity = np.eye(len(total))
        total += (1e-3 + 1e-7 * total.trace()) * identity  # against float32's rounding
        norm = identity[1:, 1:] if landmarks is None else compute_kernel(landmarks, landmarks)
        total[:-1, :-1] += penalty * norm
        # By fold, the inverse Cholesky factor of the system without it.
        self.whitenings = {
            fold: invert_factor(total - grams[fold] if fold < FOLD_COUNT else total).astype("f")
            for fold in sorted({*grams, FOLD_COUNT})
        }
        self.inflation = self._build_inflation(groups)

    def fit_predict(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's held-out prediction of the centred `targets`, and the basis weights of
        a fit to all rows."""
        shape = len(self.basis.centre) + 1, targets.shape[1]
        moments = {fold: np.zeros(shape, np.float32) for fold in self.whitenings}
        for chunk, inputs in self._iterate_inputs():
            moments[chunk.fold] += inputs.T @ targets[chunk.rows]
        total = np.sum(list(moments.values()), 0)
        weights = {
            fold: factor @ (factor.T @ (total - moments[fold] if fold < FOLD_COUNT else total))
            for fold, factor in self.whitenings.items()
        }
        predicted, others = np.empty(targets.shape, np.float32), np.flatnonzero(~self.is_fitted)
        basis_weights = weights[FOLD_COUNT][:-1]  # The intercept of all rows is zero.
        predicted[others] = self.basis.project(self.features[others], basis_weights)
        for chunk, inputs in self._iterate_inputs():
            predicted[chunk.rows] = inputs @ weights[chunk.fold]
        predicted -= self.inflation @ (targets - predicted)
        return predicted, basis_weights

    def _iterate_inputs(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        cell_count = 0
        for index, chunk in enumerate(self.chunks):
            cell_count += len(chunk.rows) * len(self.basis.centre)
            if index < len(self._cache):
                yield chunk, self._cache[index]
                continue
            inputs = self.basis.transform(self.features[chunk.rows], has_intercept=True)
            if cell_count <= MAX_CACHED_CELLS and self.basis.landmarks is not None:
                self._cache.append(inputs)
            yield chunk, inputs

    def _build_inflation(self, groups: np.ndarray) -> sparse.csr_array:
        """Return the matrix that corrects a small group's residuals for leaving it out: (I − H)⁻¹ −
        I, where H is the group's block of the hat matrix."""
        whitening = np.asfortranarray(self.whitenings[FOLD_COUNT].T)
        entries = [(np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.int32))]
        for chunk, inputs in self._iterate_inputs():
            if chunk.fold < FOLD_COUNT:
                continue
            whitened = linalg.blas.strmm(1, whitening, inputs.T, lower=True).T
            _, starts, sizes = np.unique(groups[chunk.rows], return_index=True, return_counts=True)
            for size in np.unique(sizes):
                members = starts[sizes == size, None] + np.arange(size)
                parts, identity = whitened[members], np.eye(size, dtype=np.float32)
                values = np.linalg.inv(identity - parts @ parts.transpose(0, 2, 1)) - identity
                rows = chunk.rows[members].astype(np.int32)
                indices = np.broadcast_arrays(rows[:, :, None], rows[:, None])
                entries.append((values.ravel(), indices[0].ravel(), indices[1].ravel()))
        values, *coordinates = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, tuple(coordinates)), (len(groups), len(groups)))


def predict_held_out_folds(
    kernel: np.ndarray, targets: np.ndarray, folds: np.ndarray, penalty: float
) -> np.ndarray:
    """Predict each fold from the others, in the dual form: a fold's residuals are
    A[fold, fold]⁻¹ (A targets)[fold], where A is the inverse of the penalised `kernel`.

    For one fit to a kernel that is already computed, it takes a tenth of `HeldOutRidge`'s time.
    """
    inverse = linalg.inv(
        kernel + np.float32(penalty) * np.eye(len(kernel), dtype=np.float32), assume_a="pos"
    )
    weights, predicted = inverse @ targets, targets.copy()
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        predicted[rows] -= linalg.solve(inverse[np.ix_(rows, rows)], weights[rows], assume_a="pos")
    return predicted


def compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    kernel = compute_similarity(first, second)
    return np.asarray(np.exp(kernel, out=kernel))


def _split_into_chunks(groups: np.ndarray) -> Iterator[Chunk]:
    """Yield chunks of fitted rows, with each small group contiguous within one chunk."""
    rows = np.argsort(groups, kind="stable")[(groups < 0).sum() :]
    _, inverse, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    is_large = sizes > np.clip(MAX_INFLATION_CELLS // len(groups), 1, MAX_SMALL_GROUP)
    folds = np.where(is_large, np.cumsum(is_large) % FOLD_COUNT, FOLD_COUNT)[inverse]
    for fold in np.unique(folds).tolist():
        members = rows[folds == fold]
        edges = np.arange(CHUNK_ROWS, len(members), CHUNK_ROWS)
        if fold == FOLD_COUNT:
            edges = np.searchsorted(groups[members], groups[members[edges]])
        yield from (Chunk(part, fold) for part in np.split(members, edges))
