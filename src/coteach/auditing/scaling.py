"""Features on a common scale, with a mean square of one."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.matrix import Matrix, build_matrix

MIN_EMBEDDING_WIDTH = 64  # From this width, a row's direction is more informative than its norm.
MAX_SAMPLE_ROWS, MAX_DECILE_ROWS = 20_000, 1000
# An extreme value, such as −9999 for "missing", must not dominate its column or its row.
FENCE_WIDTH = 10  # in interdecile ranges, beyond the outer deciles
MAX_Z_SCORE = 8


@dataclass(frozen=True)
class Scaling:
    mean: np.ndarray
    deviation: np.ndarray
    # The leading columns that are measured alike in every row; None for all. The others may be
    # imputed or held out, so they have no part in a row's norm, in copies or in outliers.
    measured_width: int | None = None

    @property
    def clip_bound(self) -> float | None:
        return get_clip_bound(len(self.mean))

    def transform(self, features: np.ndarray) -> np.ndarray:
        result = convert_to_float32(features)
        result -= self.mean
        result /= self.deviation
        if bound := self.clip_bound:
            return result.clip(-bound, bound)
        measured = result[:, : self.measured_width]
        mean_squares = np.einsum("nd,nd->n", measured, measured) / measured.shape[1]
        result /= np.sqrt(mean_squares + 1e-12)[:, None]
        return result

    def view_scaled(self, *parts: np.ndarray) -> Matrix:
        """Return the scaled rows of all `parts`. A large matrix is scaled lazily."""
        return build_matrix(parts, self.transform)


def convert_to_float32(values: np.ndarray) -> np.ndarray:
    """Return a float32 copy of finite `values`. NumPy's own conversion of float16 takes three times
    as long."""
    if values.dtype != np.float16:
        return values.astype(np.float32, order="C")
    bits = values.view(np.int16).astype(np.int32, order="C")
    bits <<= 13
    bits &= ~np.int32(0b111 << 28)  # the copies of the sign
    result = bits.view(np.float32)
    result *= np.float32(2.0**112)  # the difference between the exponents' biases
    return result


def get_clip_bound(width: int) -> float | None:
    """Return the bound on scaled values, or None if each row is normalised instead."""
    return None if width >= MIN_EMBEDDING_WIDTH else MAX_Z_SCORE


def fit_scaling(features: np.ndarray, measured_width: int | None = None) -> Scaling:
    sample = features[:: 1 + len(features) // MAX_SAMPLE_ROWS].astype(float)
    is_inlier = _find_inliers(sample)
    mean, deviation = sample.mean(0, where=is_inlier), sample.std(0, where=is_inlier)
    is_constant = deviation <= np.finfo(np.float32).eps * np.abs(mean) + 1e-30
    deviation[is_constant] = np.maximum(np.abs(mean[is_constant]), 1)
    return Scaling(mean.astype(np.float32), deviation.astype(np.float32), measured_width)


def _find_inliers(sample: np.ndarray) -> np.ndarray:
    low, high = np.quantile(sample[:: 1 + len(sample) // MAX_DECILE_ROWS], [0.1, 0.9], 0)
    margin = np.where(high > low, FENCE_WIDTH * (high - low), np.inf)  # Sparse columns keep all.
    if get_clip_bound(sample.shape[1]):
        return np.asarray((sample >= low - margin) & (sample <= high + margin))
    # An embedding's rare large values are signal, so only a far, isolated extreme is left out.
    is_inlier = np.ones(sample.shape, bool)
    for extremes, fence in ((sample.min(0), low), (sample.max(0), high)):
        for column in np.flatnonzero(np.abs(extremes - fence) > FENCE_WIDTH * margin):
            is_other = sample[:, column] != extremes[column]
            if np.ptp(sample[is_other, column]) < margin[column]:
                is_inlier[:, column] = is_other
    return is_inlier
