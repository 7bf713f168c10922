"""The analysis of a data set with several tags for each image."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from msgspec import structs
from scipy.stats import rankdata

from coteach.auditing.config import DEFAULT_CONFIG
from coteach.auditing.fitted import SampleScores
from coteach.auditing.outliers import OutlierModel
from coteach.auditing.spot_check import compute_wilson_interval
from coteach.auditing.tags.auditor import MultiLabelAuditor, TagScores
from coteach.data.tag_matrix import TagMatrix, encode_tags
from coteach.data.tags import format_tags
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.audit import check_auditable
from coteach.pipeline.diagnose import Columns, Diagnosis
from coteach.progress import logger, start_step
from coteach.storage.record import TagSummary
from coteach.storage.tags import TagFindings


class TagAnalysis(Analysis):
    """In the findings an image's class is its set of tags, and its `p_wrong` is its worst tag's."""

    @functools.cached_property
    def tag_auditor(self) -> MultiLabelAuditor:
        if self.reference:
            return cast(MultiLabelAuditor, self.reference.auditor)
        assert self.features is not None
        check_auditable(self.dataset)
        logger.info("Looking for missing and spurious tags.")
        start_step("Looking for wrong tags")
        given, is_trusted = self._matrices["train"]
        return MultiLabelAuditor(self.seed).fit(
            self.features.index,
            given,
            self.dataset.train.get_group_ids(),
            trusted=is_trusted,
            tag_embeddings=self._class_embeddings,
        )

    def get_outlier_model(self) -> OutlierModel | None:
        return self.tag_auditor.get_outlier_model()

    def get_name_share(self) -> float:
        return 0

    def get_held_out_predictions(self) -> np.ndarray:
        return self.tag_auditor.scores_.probabilities

    def save_auditor(self, path: Path) -> None:
        self.tag_auditor.save(path)

    def diagnose(self) -> Diagnosis:
        pairs = {
            split: self._score_pairs(split, judged.rows) for split, judged in self._scores.items()
        }
        columns = {
            split: _build_columns(judged.scores, pairs[split])
            for split, judged in self._scores.items()
        }
        diagnosis = self._build_diagnosis(list(self._set_indices), self._scores, columns)
        findings, order, summary = diagnosis.findings, diagnosis.order, diagnosis.summary
        given = np.concatenate([self._matrices[s].given[j.rows] for s, j in self._scores.items()])[
            order
        ]
        scores = TagScores(
            *(np.concatenate(part)[order] for part in zip(*pairs.values(), strict=True))
        )
        p_any_wrong = 1 - (1 - scores.p_wrong).prod(1, dtype=float)
        rows, splits = findings.get_counted_mask(bool(self.reference)), {}
        for split, part in summary.splits.items():
            total = p_any_wrong[findings["split"] == split].sum()
            splits[split] = structs.replace(
                part, noise_rate=float(total / max(part.images - part.unlabelled, 1))
            )
        rate, low, high = compute_wilson_interval(
            float(p_any_wrong[rows].sum()), max(int(rows.sum()), 1)
        )
        tags = [
            _summarise_tag(
                name,
                given[rows, i],
                *(s[rows, i] for s in (scores.p_wrong, scores.suspect, scores.probabilities)),
            )
            for i, name in enumerate(self.dataset.tags)
        ]
        summary = structs.replace(
            summary,
            noise_rate=rate,
            noise_interval=(low, high),
            held_out_score=None,
            splits=splits,
            tags=tags,
        )
        return replace(
            diagnosis, summary=summary, tags=TagFindings(given, scores.posterior, scores.suspect)
        )

    @functools.cached_property
    def _matrices(self) -> dict[str, TagMatrix]:
        return {split: encode_tags(self.dataset, split) for split in self.dataset.splits}

    @functools.cached_property
    def _set_indices(self) -> dict[str, int]:
        """The given sets. Scoring adds those that it suggests."""
        return {name: index for index, name in enumerate(self.dataset.classes)}

    def _encode_sets(
        self, is_present: np.ndarray, given: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """A row keeps its label if it agrees with every known tag; an unknown tag stays out."""
        tags, indices, result = self.dataset.tags, self._set_indices, labels.copy()
        is_present = is_present & ((given >= 0) | (labels < 0)[:, None])
        for row in np.flatnonzero((is_present != (given > 0)).any(1) | (labels < 0)):
            name = format_tags(tags[column] for column in np.flatnonzero(is_present[row]))
            result[row] = indices.setdefault(name, len(indices))
        return result

    def _score_pairs(self, split: str, rows: np.ndarray) -> TagScores:
        if split == "train" and not self.reference:
            return self.tag_auditor.scores_
        assert self.features is not None
        given, is_trusted = (matrix[rows] for matrix in self._matrices[split])
        return self.tag_auditor.score_samples(
            self.features.features[split][rows], given, trusted=is_trusted
        )

    def _get_fitted_outlier_scores(self) -> np.ndarray:
        return self.tag_auditor.outlier_score_

    def _score_rows(self, split: str, rows: np.ndarray) -> SampleScores:
        scores, labels = self._score_pairs(split, rows), self.dataset.splits[split].labels[rows]
        given = self._matrices[split].given[rows]
        proposed = np.where(given < 0, scores.posterior > 0.5, (given > 0) ^ scores.suspect)
        return SampleScores(
            p_wrong=np.where(labels >= 0, scores.p_wrong.max(1), np.nan),
            suspect=scores.suspect.any(1),
            suggested=self._encode_sets(proposed, given, labels),
            predicted=self._encode_sets(scores.probabilities > 0.5, given, labels),
            outlier_score=scores.outlier_score,
            posterior=scores.posterior,
            copy_of=scores.copy_of,
        )


def _build_columns(scores: SampleScores, pairs: TagScores) -> Columns:
    certainty = np.maximum(pairs.posterior, 1 - pairs.posterior)
    confidence = np.where(pairs.suspect, pairs.p_wrong, certainty).min(1)
    return {
        "outlier": scores.outlier_score > DEFAULT_CONFIG.outlier_threshold,
        "p_suggested": confidence,
        "target_classes": np.c_[scores.suggested, scores.predicted].astype(np.int32),
        "target_probabilities": np.c_[confidence, 1 - confidence],  # for the labelling priority
    }


def _summarise_tag(
    name: str,
    given: np.ndarray,
    p_wrong: np.ndarray,
    suspect: np.ndarray,
    probabilities: np.ndarray,
) -> TagSummary:
    count, other_count = int((given > 0).sum()), int((given == 0).sum())
    rank_sum = rankdata(probabilities[given >= 0])[given[given >= 0] > 0].sum()
    auc = float(rank_sum / count - (count + 1) / 2) / other_count if count and other_count else None
    missing, spurious = (float(p_wrong[given == value].sum()) for value in (0, 1))
    return TagSummary(name, count, missing, spurious, int(suspect.sum()), auc)
