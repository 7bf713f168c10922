"""Compact embeddings: rows as int8 vectors on their principal components."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import list_blocks, normalise_norms
from coteach.auditing.scaling import convert_to_float32

MAX_SAMPLE_ROWS, OVERSAMPLING = 2000, 96
UNIT = 127  # the norm of an embedding
CACHED_VALUE_COUNT = 2**17  # that are converted at a time, so that they stay in the CPU's cache


@dataclass(frozen=True)
class Embedder:
    """Field names are the stored keys."""

    mean: np.ndarray
    projection: np.ndarray

    def embed_features(self, features: np.ndarray) -> np.ndarray:
        parts = (convert_to_float32(features[b]) - self.mean for b in list_blocks(len(features)))
        vectors = [(UNIT * normalise_norms(part @ self.projection)).round() for part in parts]
        return np.concatenate(
            [np.empty((0, self.projection.shape[1])), *vectors], dtype="i1", casting="unsafe"
        )


def fit_embedder(features: np.ndarray, width: int) -> Embedder:
    """Standardises the columns."""
    sample = features[:: 1 + len(features) // MAX_SAMPLE_ROWS].astype(np.float32)
    mean, deviation = sample.mean(0), sample.std(0) + 1e-12
    return Embedder(mean, find_components((sample - mean) / deviation, width) / deviation[:, None])


def find_components(centred: np.ndarray, width: int) -> np.ndarray:
    """One pass of a randomised range finder, and then the exact components within that range."""
    probes = np.random.default_rng(0).standard_normal((len(centred), width + OVERSAMPLING), "f")
    basis = np.linalg.qr(centred.T @ (centred @ (centred.T @ probes)))[0]
    return np.asarray(basis @ np.linalg.svd(centred @ basis, full_matrices=False)[2][:width].T)


def compute_products(vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return `vectors @ query` for int8 `vectors`, with no float copy of them all."""
    result, size = np.empty(len(vectors), np.float32), CACHED_VALUE_COUNT // vectors.shape[1]
    for start in range(0, len(vectors), size):
        np.dot(vectors[start : start + size].astype("f"), query, out=result[start : start + size])
    return result
