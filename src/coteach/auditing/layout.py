"""A map of embeddings in two dimensions: t-SNE on landmarks, and the other rows among them."""

from dataclasses import dataclass

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.embedding import UNIT

MAX_ROW_COUNT, MAX_LANDMARK_COUNT = 50_000, 1000
NEIGHBOUR_COUNT, TEMPERATURE = 6, 0.1  # of the cosine similarity
MAX_DISTANCE = 0.1  # from the nearest landmark; a mean with a farther one would lie in a gap


@dataclass(frozen=True)
class Layout:
    """Field names are the stored keys."""

    rows: np.ndarray  # a random sample beyond `MAX_ROW_COUNT`
    points: np.ndarray  # (rows, 2), from 0 to 1


def compute_layout(embeddings: np.ndarray) -> Layout:
    from sklearn.manifold import TSNE

    rows = np.random.default_rng(0).permutation(len(embeddings))[:MAX_ROW_COUNT]
    vectors = embeddings[rows].astype(np.float32) / UNIT
    landmarks = vectors[:MAX_LANDMARK_COUNT]
    anchors = np.random.default_rng(0).random((len(landmarks), 2), np.float32)
    if len(np.unique(landmarks, axis=0)) > 2 and vectors.shape[1] > 1:
        perplexity = min(20, len(landmarks) / 4)
        tsne = TSNE(perplexity=perplexity, max_iter=400, angle=0.8, random_state=0)
        anchors = tsne.fit_transform(landmarks)
        anchors = (anchors - anchors.min(0)) / np.ptp(anchors, axis=0).clip(1e-12)
    others = vectors[len(landmarks) :]
    placed = [_interpolate(others[b] @ landmarks.T, anchors) for b in list_blocks(len(others))]
    return Layout(rows, np.concatenate([anchors, *placed]))


def _interpolate(similarities: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    nearest = np.argpartition(similarities, -NEIGHBOUR_COUNT, 1)[:, -NEIGHBOUR_COUNT:]
    distances = np.linalg.norm(anchors[nearest] - anchors[similarities.argmax(1), None], axis=2)
    weights = np.exp(np.take_along_axis(similarities, nearest, 1) / TEMPERATURE)
    weights *= distances <= MAX_DISTANCE
    return np.asarray(np.einsum("nk,nkd->nd", weights / weights.sum(1)[:, None], anchors[nearest]))
