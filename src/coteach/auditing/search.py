"""The vectors by which a run's images are found: by an example, by words, or on a map."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from coteach.auditing.arrays import list_blocks, normalise_norms
from coteach.auditing.embedding import (
    MAX_SAMPLE_ROWS,
    UNIT,
    Embedder,
    compute_products,
    find_components,
)
from coteach.auditing.isolation import select_evenly
from coteach.auditing.layout import Layout
from coteach.auditing.scaling import convert_to_float32

VECTOR_WIDTH, TEXT_WIDTH = 128, 256


class Matches(NamedTuple):
    rows: np.ndarray  # the best first
    scores: np.ndarray  # cosine similarities


@dataclass(frozen=True)
class TextSpace:
    """The images in the space of a text tower. Field names are the stored keys."""

    backbone: str
    mean: np.ndarray
    components: np.ndarray  # A row's unit vector is about `mean + components @ vector`.
    vectors: np.ndarray  # int8
    measured_count: int  # The others' features were imputed.

    def find_matches(self, text_vector: np.ndarray, count: int) -> Matches:
        scores = compute_products(self.vectors, text_vector @ self.components)
        return _select_best(scores + self.mean @ text_vector, count)


@dataclass(frozen=True)
class SearchIndex:
    """Its rows are those of the run's findings. Field names are the stored keys."""

    vectors: np.ndarray  # int8
    embedder: Embedder | None = None  # None for a run that predates the index
    text: TextSpace | None = None
    layout: Layout | None = None  # None if it is left for the review page to compute

    def reorder_rows(self, order: np.ndarray) -> Self:
        text = self.text and replace(self.text, vectors=self.text.vectors[order])
        layout = self.layout and replace(self.layout, rows=np.argsort(order)[self.layout.rows])
        return replace(self, vectors=self.vectors[order], text=text, layout=layout)

    def find_matches(self, vector: np.ndarray, count: int) -> Matches:
        return _select_best(compute_products(self.vectors, vector / np.float32(UNIT**2)), count)


def build_text_space(
    backbone: str, parts: list[np.ndarray], is_measured: np.ndarray, rows: np.ndarray
) -> TextSpace:
    """`parts` are the backbone's outputs, of which `rows` are indexed. Imputed rows have a low
    rank, so the components are those of the measured ones."""
    blocks = [part[block] for part in parts for block in list_blocks(len(part))]
    fitted = np.flatnonzero(is_measured) if is_measured.any() else rows
    fitted, starts = select_evenly(fitted, MAX_SAMPLE_ROWS), np.cumsum([0, *map(len, blocks)])
    pieces = np.split(fitted, np.searchsorted(fitted, starts[1:-1]))
    sample = np.concatenate([b[p - s] for b, p, s in zip(blocks, pieces, starts, strict=False)])
    sample = normalise_norms(convert_to_float32(sample))
    components = find_components(sample - (mean := sample.mean(0)), TEXT_WIDTH)
    steps = np.abs((sample - mean) @ components).max(0).clip(1e-3) * 1.5 / UNIT

    def quantise_block(block: np.ndarray) -> np.ndarray:
        centred = normalise_norms(convert_to_float32(block)) - mean
        return np.asarray((centred @ components / steps).round().clip(-UNIT, UNIT), np.int8)

    vectors = np.concatenate(list(map(quantise_block, blocks)))[rows]
    return TextSpace(backbone, mean, components * steps, vectors, int(is_measured[rows].sum()))


def _select_best(scores: np.ndarray, count: int) -> Matches:
    rows = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    rows = rows[np.lexsort((rows, -scores[rows]))]
    return Matches(rows, scores[rows])
