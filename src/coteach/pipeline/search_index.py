"""Builds the index by which a run's images are found, and ranks its unlabelled images."""

from collections.abc import Mapping

import numpy as np

from coteach.auditing.arrays import list_blocks
from coteach.auditing.embedding import fit_embedder
from coteach.auditing.layout import compute_layout
from coteach.auditing.priority import compute_priorities
from coteach.auditing.search import VECTOR_WIDTH, SearchIndex, TextSpace, build_text_space
from coteach.features.text import has_text_tower
from coteach.pipeline.class_names import find_output_columns
from coteach.pipeline.embed import Embedding, FeatureSet

MIN_MAPPED_COUNT = 300  # The report shows fewer images better in its galleries.


def build_search_index(features: FeatureSet, indices: np.ndarray) -> SearchIndex:
    """`indices` selects and orders the rows of all splits."""
    parts = list(features.features.values())
    embedder = fit_embedder(max(parts, key=len), VECTOR_WIDTH)
    vectors = np.concatenate(list(map(embedder.embed_features, parts)))[indices]
    has_images = isinstance(features, Embedding)
    text = _build_text_space(features, indices) if isinstance(features, Embedding) else None
    layout = compute_layout(vectors) if has_images and len(vectors) >= MIN_MAPPED_COUNT else None
    return SearchIndex(vectors, embedder, text, layout)


def rank_unlabelled(vectors: np.ndarray | None, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a priority for each row of the findings' `columns`; NaN for a labelled one."""
    is_pool = columns["label"] < 0
    priorities = np.full(len(is_pool), np.nan, np.float32)
    if is_pool.any():
        vectors = np.zeros((len(is_pool), 1), np.int8) if vectors is None else vectors
        posterior = columns["target_probabilities"][is_pool]
        posterior[columns["outlier"][is_pool]] = np.eye(
            1, posterior.shape[1]
        )  # It teaches nothing.
        labelled = vectors[~is_pool & (columns["split"] == "train")]
        priorities[is_pool] = compute_priorities(vectors[is_pool], posterior, labelled)
    return priorities


def _build_text_space(embedding: Embedding, indices: np.ndarray) -> TextSpace | None:
    extractor, plan = embedding.extractor, embedding.extractor.plan
    names = list(filter(has_text_tower, plan.list_backbones())) if plan.pretrained else []
    if not names or not (columns := find_output_columns(extractor, names[-1])):
        return None
    parts = list(embedding.features.values())
    is_measured = np.ones(sum(map(len, parts)), bool)
    if columns.start and plan.cascade and (gate := plan.cascade.gate):
        blocks = (part[b, : columns.start] for part in parts for b in list_blocks(len(part)))
        is_measured = np.concatenate(list(map(gate.find_uncertain, blocks)))
    return build_text_space(names[-1], [part[:, columns] for part in parts], is_measured, indices)
