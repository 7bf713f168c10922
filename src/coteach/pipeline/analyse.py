"""Features, the audit and the findings: the stage that `train`, `audit` and `compare` share."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.index import FeatureIndex
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.data.dataset import Dataset
from coteach.errors import CoteachError, format_names
from coteach.features.plan import FeaturePlan
from coteach.pipeline.audit import audit_labels
from coteach.pipeline.conflicts import reconcile_conflicts
from coteach.pipeline.diagnose import Diagnosis, diagnose_data
from coteach.pipeline.duplicates import Duplicates, find_duplicates
from coteach.pipeline.embed import Embedding, FeatureSet, embed_images, embed_with_extractor
from coteach.pipeline.given_arrays import GivenArray
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.prepare import PreparedData
from coteach.pipeline.reference import KnownImages, ReferenceRun
from coteach.pipeline.scoring import SplitScores, score_splits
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
            return self.reference.auditor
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
        return embedding.class_names.build_matrix(self.dataset.classes, embedding.extractor)

    @functools.cached_property
    def duplicates(self) -> Duplicates:
        duplicates = find_duplicates(self.dataset, self.features)
        if not self.reference:
            return duplicates
        names, posteriors = self._known_images
        return duplicates.add_known_images(names, list(posteriors))

    def get_posterior(self, split: str) -> np.ndarray:
        """The rows that the audit cannot judge are zero."""
        posterior = np.zeros((len(self.dataset.splits[split]), len(self.dataset.classes)), "f")
        if judged := self._scores.get(split):
            posterior[judged.rows] = judged.scores.posterior
        return posterior

    def diagnose(self) -> Diagnosis:
        reference_path = str(self.reference.directory) if self.reference else None
        dataset, duplicates = self.dataset, self.duplicates
        scores = reconcile_conflicts(
            dataset, self._scores, duplicates, self._known_images.posteriors
        )
        return diagnose_data(
            dataset, self.auditor, scores, duplicates, self.features, self.source, reference_path
        )

    @functools.cached_property
    def _known_images(self) -> KnownImages:
        if not self.reference:
            return KnownImages({}, {})
        return self.reference.find_known_images(self.dataset, self._scores)

    @functools.cached_property
    def _scores(self) -> dict[str, SplitScores]:
        dataset, is_fitted = self.dataset, not self.reference
        scores = score_splits(dataset, self.auditor, self.features, self.probabilities, is_fitted)
        if not scores:
            raise CoteachError(
                "no label is a class of the reference run: this data has "
                f"{format_names(dataset.unseen)}, and that run {format_names(dataset.classes)}"
            )
        return scores


def analyse_images(
    prepared: PreparedData,
    settings: Settings,
    runtime: Runtime,
    reference: ReferenceRun | None = None,
    origin: RunOrigin | None = None,
) -> Analysis:
    """Computes the features: those that suit the data, or those of `reference`."""
    if reference:
        extractor = reference.load_extractor(runtime, prepared.value_ranges)
        prepared, embedding = embed_with_extractor(prepared, settings, extractor)
    else:
        prepared, embedding = embed_images(prepared, settings, runtime, origin)
    return Analysis(prepared, settings.seed, embedding, reference=reference)


def analyse_arrays(
    prepared: PreparedData,
    settings: Settings,
    given: Mapping[str, GivenArray],
    reference: ReferenceRun | None = None,
) -> Analysis:
    """`given` holds the user's "features", "probabilities", or both."""
    listing, dataset, features, probabilities = prepared.listing, prepared.dataset, None, {}
    if array := given.get("features"):
        by_split = dataset.divide_by_split(values := array.align_rows(listing, dataset))
        index = FeatureIndex.build(values if reference else by_split["train"])
        features = FeatureSet(by_split, index)
    if array := given.get("probabilities"):
        class_order = () if listing.is_ordered else listing.class_order
        array = array.align_classes(dataset.classes, class_order)
        probabilities = dataset.divide_by_split(array.align_rows(listing, dataset))
    return Analysis(prepared, settings.seed, features, probabilities, reference)
