"""`MultiLabelAuditor`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from coteach.auditing import inputs
from coteach.auditing.archive import read_archive, write_archive
from coteach.auditing.arrays import encode_one_hot
from coteach.auditing.calibration import select_suspects
from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.folds import FOLD_COUNT, assign_folds
from coteach.auditing.index import FeatureIndex
from coteach.auditing.known_rows import KnownRows
from coteach.auditing.neighbours import search_references
from coteach.auditing.outlier_fitting import fit_outlier_model
from coteach.auditing.outliers import OutlierModel
from coteach.auditing.scaling import Scaling
from coteach.auditing.tags.fitting import TagEstimate, TagModel, fit_tag_model
from coteach.auditing.tags.sources import Linear
from coteach.errors import CoteachError
from coteach.files import expand_path

MAX_KNOWN_ROWS = 20_000  # that are stored, to find their copies in a batch


class TagScores(NamedTuple):
    """The findings on some rows. The first four are (rows, tags).

    Attributes:
        p_wrong: The probability that a tag is missing or spurious; 0 where it is unknown.
        suspect: Whether the pair is flagged.
        posterior: The probability that the image truly has the tag.
        probabilities: The same without the pair's own given value.
        outlier_score: Larger for a row that is further from the fitted rows.
        copy_of: The index of a fitted row that is a near-duplicate, or −1.
    """

    p_wrong: np.ndarray
    suspect: np.ndarray
    posterior: np.ndarray
    probabilities: np.ndarray
    outlier_score: np.ndarray
    copy_of: np.ndarray


@dataclass(frozen=True)
class _State:
    """Field names are stored keys."""

    offset: np.ndarray | None
    scaling: Scaling
    model: TagModel
    outliers: OutlierModel | None
    outlier_scores: np.ndarray
    known: KnownRows


class MultiLabelAuditor:
    """Finds missing and spurious tags, from features and an indicator matrix.

    Args:
        seed: Seeds the folds.

    Attributes:
        scores_: The `TagScores` of the fitted rows, each from models that did not see it.
        p_wrong_: (rows, tags); as in `scores_`. `p_wrong_.max(1)` ranks the images.
        suspect_: (rows, tags); as in `scores_`.
        posterior_: (rows, tags); as in `scores_`.
        missing_rate_: For each tag, the share of its true images that lack it.
        spurious_rate_: For each tag, the share of the other images that have it.
        groups_: An id for each row, which copies and the members of a group share.
        outlier_score_: For each fitted row.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def fit(
        self,
        features: Any,
        tags: Any,
        groups: Any = None,
        *,
        trusted: Any = None,
        tag_embeddings: Any = None,
    ) -> Self:
        """Audit `tags`.

        Args:
            features: An (N, D) matrix.
            tags: An (N, T) matrix of 1 and 0, dense or sparse. NaN or −1 is unknown.
            groups: N values; rows with the same one never judge each other.
            trusted: An (N, T) mask of the pairs that are known to be right.
            tag_embeddings: (T, D), such as the names in the space of the features.

        Returns:
            This auditor.

        Raises:
            CoteachError: An argument has the wrong shape or invalid values.
        """
        given, offset, index = _convert_tags(tags), None, features
        if not isinstance(features, FeatureIndex):
            matrix = inputs.convert_matrix(features, "features", len(given), None)
            offset = inputs.find_offset(matrix)
            index = FeatureIndex.build(inputs.remove_offset(matrix, offset))
        is_trusted = (
            np.zeros(given.shape, bool) if trusted is None else _convert_mask(trusted, given)
        )
        if groups is not None and len(groups) != len(given):
            raise CoteachError(f"groups has {len(groups)} values for {len(given)} rows")
        if tag_embeddings is not None:
            shape = given.shape[1], index.scaled.shape[1]
            tag_embeddings = inputs.convert_matrix(tag_embeddings, "tag_embeddings", *shape)
        ids = np.arange(len(given)) if groups is None else inputs.encode_groups(groups, "groups")
        sets = np.unique(np.packbits(given > 0, axis=1), axis=0, return_inverse=True)[1]
        self.groups_ = index.find_groups(sets, ids)
        rarest = ((given > 0) / (given > 0).sum(0).clip(1)).argmax(1)
        folds = assign_folds(rarest, self.groups_, FOLD_COUNT, self.seed)
        model, estimate = fit_tag_model(index, given, is_trusted, folds, tag_embeddings)
        likeliest = estimate.probabilities.argmax(1)
        classes = encode_one_hot(likeliest, given.shape[1])
        outliers, scores = fit_outlier_model(
            index, likeliest, classes, likeliest, self.groups_, DEFAULT_CONFIG
        )
        rows = np.arange(len(given))[:: 1 + (len(given) - 1) // MAX_KNOWN_ROWS]
        known = KnownRows(index.scaled[rows].astype(np.float16), rows, index.copies.whitening)
        self._restore(_State(offset, index.scaling, model, outliers, scores, known))
        self.scores_ = _build_scores(estimate, given, scores, np.full(len(given), -1))
        self.p_wrong_, self.suspect_, self.posterior_ = self.scores_[:3]
        return self

    def score_samples(self, features: Any, tags: Any, *, trusted: Any = None) -> TagScores:
        """Score rows that `fit` has not seen, under the fitted rates.

        Args:
            features: An (M, D) matrix.
            tags: An (M, T) matrix, as in `fit`.
            trusted: An (M, T) mask, as in `fit`.

        Raises:
            CoteachError: The auditor is not fitted, or an argument does not match those of `fit`.
        """
        state, given = self._get_state(), _convert_tags(tags)
        if given.shape[1] != len(self.missing_rate_):
            raise CoteachError(f"tags must have {len(self.missing_rate_)} columns")
        matrix = inputs.convert_matrix(features, "features", len(given), len(state.scaling.mean))
        scaled = state.scaling.transform(inputs.remove_offset(matrix, state.offset))
        estimate, scores = state.model.score_rows(scaled, given), np.zeros(len(given), np.float32)
        if outliers := state.outliers:
            distances = outliers.metric.measure(scaled, np.arange(len(given)))
            scores = outliers.standardise(*distances, estimate.probabilities.argmax(1))
        if trusted is not None:
            posterior = np.where(_convert_mask(trusted, given), given, estimate.posterior)
            estimate = estimate._replace(posterior=posterior)
        neighbours = search_references(scaled, state.known.features.astype(np.float32))
        return _build_scores(
            estimate, given, scores, state.known.find_copies(scaled, neighbours, DEFAULT_CONFIG)
        )

    def get_outlier_model(self) -> OutlierModel | None:
        """Return the model of scaled features' outlier scores; None under 20 fitted rows."""
        return self._get_state().outliers

    def build_linear_model(self) -> Linear:
        """Return each tag's logit as a function of the scaled features alone."""
        return self._get_state().model.build_linear_model()

    def save(self, path: str | Path) -> None:
        """Write what `score_samples` needs as one `.npz` file, with no pickle."""
        write_archive(expand_path(path), self._get_state())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read an auditor that `save` wrote. Raises `CoteachError` if the file is damaged."""
        (auditor := cls())._restore(read_archive(expand_path(path), _State))
        return auditor

    def _restore(self, state: _State) -> None:
        self._state, self.outlier_score_ = state, state.outlier_scores
        self.missing_rate_ = state.model.noise.missing_rate
        self.spurious_rate_ = state.model.noise.spurious_rate

    def _get_state(self) -> _State:
        if not hasattr(self, "_state"):
            raise CoteachError("this MultiLabelAuditor is not fitted; call fit first")
        return self._state


def _convert_tags(tags: Any) -> np.ndarray:
    try:
        values = np.nan_to_num(
            np.asarray(tags.toarray() if hasattr(tags, "toarray") else tags, "f"), nan=-1
        )
    except (ValueError, TypeError):
        values = np.empty(0)
    if values.ndim != 2 or not values.size or not np.isin(values, (-1, 0, 1)).all():
        raise CoteachError("tags must be a matrix of 1 and 0, with NaN or -1 where it is unknown")
    return values.astype(np.int8)


def _convert_mask(trusted: Any, given: np.ndarray) -> np.ndarray:
    if np.shape(trusted) != given.shape:
        raise CoteachError(f"trusted must have the shape of tags, {given.shape}")
    return np.asarray(np.asarray(trusted, bool) & (given >= 0))


def _build_scores(
    estimate: TagEstimate, given: np.ndarray, outlier_scores: np.ndarray, copy_of: np.ndarray
) -> TagScores:
    p_wrong = np.abs(given - estimate.posterior) * (given >= 0)
    return TagScores(
        p_wrong,
        select_suspects(p_wrong.ravel(), DEFAULT_CONFIG.min_suspect_probability).reshape(
            p_wrong.shape
        ),
        estimate.posterior,
        estimate.probabilities,
        outlier_scores,
        copy_of,
    )
