"""A data set with its features, its audit and its findings."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, cast

import numpy as np

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.fitted import SampleScores
from coteach.auditing.outliers import OutlierModel
from coteach.config.settings import Settings
from coteach.data.dataset import Dataset
from coteach.errors import CoteachError, format_names
from coteach.features.plan import FeaturePlan
from coteach.pipeline.audit import audit_labels
from coteach.pipeline.class_findings import build_class_columns, describe_classes
from coteach.pipeline.conflicts import reconcile_conflicts
from coteach.pipeline.diagnose import Columns, Diagnosis, build_diagnosis
from coteach.pipeline.duplicates import Duplicates, find_duplicates
from coteach.pipeline.embed import Embedding, FeatureSet
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.reference import KnownImages, ReferenceRun
from coteach.pipeline.scoring import (
    SplitScores,
    collect_fitted_scores,
    impose_reviews,
    score_splits,
)
from coteach.pipeline.seeding import seed_classes
from coteach.storage.plan import describe_plan
from coteach.storage.record import FeatureSource


@dataclass(frozen=True)
class Analysis:
    """A data set with its features. The audit and the findings are computed on first use.

    Attributes:
        features: None for a fine-tuning run without an audit, and for probabilities alone.
        probabilities: The user's own, by split.
        reference: The run whose auditor scores this data, if it is a new batch.
    """

    prepared: PreparedData
    seed: int
    features: FeatureSet | None = None
    probabilities: Mapping[str, np.ndarray] = field(default_factory=dict)
    reference: ReferenceRun | None = None

    @property
    def dataset(self) -> Dataset:
        return self.prepared.dataset

    @property
    def embedding(self) -> Embedding | None:
        """The features, if a backbone computed them."""
        return self.features if isinstance(self.features, Embedding) else None

    @property
    def plan(self) -> FeaturePlan | None:
        return self.embedding.extractor.plan if self.embedding else None

    @property
    def source(self) -> FeatureSource | None:
        return describe_plan(self.plan) if self.plan else None

    def reseed(self, settings: Settings) -> Self:
        """The same features under `settings.seed`, with any noise that `settings` injects."""
        return replace(self, prepared=self.prepared.inject_noise(settings), seed=settings.seed)

    @functools.cached_property
    def auditor(self) -> LabelAuditor:
        if self.reference:
            return cast(LabelAuditor, self.reference.auditor)
        index = self.features.index if self.features else None
        dataset, train = self.dataset, replace(self.dataset.train, labels=self.training_labels)
        dataset = replace(dataset, splits=dataset.splits | {"train": train})
        probabilities = self.probabilities.get("train")
        return audit_labels(dataset, index, self.seed, probabilities, self._class_embeddings)

    @functools.cached_property
    def training_labels(self) -> np.ndarray:
        """The training split's, and those with which the names start the declared classes."""
        if not self.dataset.listing.declared_classes:
            return self.dataset.train.labels
        features = self.features.features["train"] if self.features else None
        return seed_classes(self.dataset, features, self._class_embeddings)

    @functools.cached_property
    def _class_embeddings(self) -> np.ndarray | None:
        if not (embedding := self.embedding) or not embedding.class_names:
            return None
        return embedding.class_names.build_matrix(self.dataset.outputs, embedding.extractor)

    @functools.cached_property
    def duplicates(self) -> Duplicates:
        duplicates = find_duplicates(self.dataset, self.features)
        if not self.reference:
            return duplicates
        names, posteriors = self._known_images
        return duplicates.add_known_images(names, list(posteriors))

    def get_outlier_model(self) -> OutlierModel | None:
        return self.auditor.get_outlier_model()

    def get_name_share(self) -> float:
        zero_shot = self.auditor.get_zero_shot_classifier()
        return zero_shot.share if zero_shot else 0

    def get_held_out_predictions(self) -> np.ndarray:
        """For each training row, as the run's target reduces a model's outputs."""
        return self.auditor.held_out_predicted_

    def save_auditor(self, path: Path) -> None:
        self.auditor.rename_classes(self.dataset.classes).save(path)

    def get_posterior(self, split: str) -> np.ndarray:
        """The rows that the audit cannot judge are zero."""
        posterior = np.zeros((len(self.dataset.splits[split]), len(self.dataset.classes)), "f")
        if judged := self._scores.get(split):
            posterior[judged.rows] = judged.scores.posterior
        return posterior

    def diagnose(self) -> Diagnosis:
        dataset, auditor = self.dataset, self.auditor
        scores = reconcile_conflicts(
            dataset, self._scores, self.duplicates, self._known_images.posteriors
        )
        columns = {
            s: build_class_columns(dataset, s, judged, auditor) for s, judged in scores.items()
        }
        diagnosis = self._build_diagnosis(dataset.classes, scores, columns)
        return replace(diagnosis, summary=describe_classes(diagnosis.summary, auditor, dataset))

    def _build_diagnosis(
        self, classes: list[str], scores: dict[str, SplitScores], columns: dict[str, Columns]
    ) -> Diagnosis:
        reference_path = str(self.reference.directory) if self.reference else None
        return build_diagnosis(
            self.dataset,
            classes,
            scores,
            columns,
            self.duplicates,
            self.features,
            self.source,
            reference_path,
        )

    @functools.cached_property
    def _known_images(self) -> KnownImages:
        if not self.reference:
            return KnownImages({}, {})
        return self.reference.find_known_images(self.dataset, self._scores)

    @functools.cached_property
    def _scores(self) -> dict[str, SplitScores]:
        dataset, is_fitted = self.dataset, not self.reference
        scores = score_splits(
            dataset, self._score_rows, self._get_fitted_outlier_scores(), self.features, is_fitted
        )
        if not scores:
            raise CoteachError(
                "no label is a class of the reference run: this data has "
                f"{format_names(dataset.unseen)}, and that run {format_names(dataset.classes)}"
            )
        return scores

    def _get_fitted_outlier_scores(self) -> np.ndarray:
        return self.auditor.outlier_score_

    def _score_rows(self, split: str, rows: np.ndarray) -> SampleScores:
        samples = self.dataset.splits[split]
        if split == "train" and not self.reference:
            return collect_fitted_scores(self.auditor, samples.labels >= 0)
        values = self.features.features[split][rows] if self.features else None
        given = self.probabilities[split][rows] if self.probabilities else None
        scores = self.auditor.score_samples(values, samples.labels[rows], probabilities=given)
        impose_reviews(scores, samples.labels[rows], samples.trusted[rows])
        return scores
