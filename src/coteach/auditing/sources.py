"""The logit sources of the blend.

A source scores every class of every row. To add one, subclass `LogitSource` and append it in
`list_sources`; the blend fits its weight and stores its coefficients.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from coteach.auditing.arrays import MIN_PROBABILITY, softmax
from coteach.auditing.blocks import correct_blocks
from coteach.auditing.config import AuditConfig
from coteach.auditing.discriminant import derive_discriminant
from coteach.auditing.feature_models import FeatureModels, References, weigh_neighbours
from coteach.auditing.neighbours import Neighbours
from coteach.auditing.zero_shot import ZeroShot

# What `predict` needs from one fit. The keys are stored, and must be unique among the sources.
type Coefficients = dict[str, np.ndarray]


@dataclass(frozen=True)
class TrainingRows:
    """The rows to which the blend is fitted. Exactly one of `models` and `probabilities` is set."""

    models: FeatureModels | None
    probabilities: np.ndarray | None
    groups: np.ndarray
    scene_count: int  # the effective sample size: labelled rows, with each scene counted once
    class_count: int
    is_ordered: bool


@dataclass(frozen=True)
class NewFeatures:
    """The features of rows that were not fitted."""

    scaled: np.ndarray
    references: References
    neighbours: Neighbours  # A neighbour at an infinite distance has no vote.
    # The labels that `neighbours.rows` index. With None, they index `references.voters`.
    neighbour_labels: np.ndarray | None = None


@dataclass(frozen=True)
class NewRows:
    """Rows that were not fitted, with the same field set as in `TrainingRows`."""

    features: NewFeatures | None = None
    probabilities: np.ndarray | None = None


class Targets(NamedTuple):
    """The soft targets of one fit, with the statistics that several sources use."""

    values: np.ndarray  # (N, classes); zero in the unlabelled rows, as `centred` is
    centred: np.ndarray
    class_sizes: np.ndarray
    class_means: np.ndarray

    @classmethod
    def build(cls, values: np.ndarray, is_labelled: np.ndarray) -> Self:
        sizes = values.sum(0, dtype=float)
        means = (sizes / int(is_labelled.sum())).astype(np.float32)
        return cls(values, (values - means) * is_labelled[:, None], sizes, means)


class Output(NamedTuple):
    logits: np.ndarray  # (N, classes)
    scores: np.ndarray | None = None  # on the scale of the targets, if a later source uses them


@dataclass(frozen=True)
class Fit:
    """One fit of all the sources, filled in the order of `list_sources`."""

    coefficients: Coefficients = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)  # by source name


@dataclass(frozen=True)
class LogitSource(ABC):
    """A stateless classifier: what it learns is in `Fit.coefficients`.

    Attributes:
        name: The key under which later sources find its output.
        leaks_labels: Whether a row's label reaches its own logits. EM would prefer it, and
            then find no noise, so its weight is bounded.
        prior_share: Its weight before EM, relative to the other sources'. Zero stays zero.
        is_evidence: Whether its agreement with the labels proves that the inputs predict them.
    """

    name: ClassVar[str]
    leaks_labels: ClassVar[bool] = False
    config: AuditConfig
    prior_share: float
    is_evidence: bool = True

    @abstractmethod
    def fit_predict(self, rows: TrainingRows, targets: Targets, fit: Fit) -> Output:
        """Score each row without the targets of its group, and add to `fit.coefficients`."""

    @abstractmethod
    def predict(self, rows: NewRows, fits: Sequence[Fit]) -> list[Output]:
        """Score new rows under each of `fits`, which can then share one pass over the rows."""

    def correct_labels(self, rows: TrainingRows, labels: np.ndarray) -> np.ndarray:
        """Return the labels for the first fit, given what this source knows without them."""
        return labels

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return logits for estimates of probabilities, which may be zero or negative."""
        return np.asarray(np.log(np.maximum(scores, 0) + np.float32(self.config.score_floor)))


class RidgeSource(LogitSource):
    """Kernel ridge regression, with the classes balanced."""

    name = "ridge"

    def fit_predict(self, rows: TrainingRows, targets: Targets, fit: Fit) -> Output:
        assert rows.models
        scores, weights = rows.models.kernel_ridge.fit_predict(targets.centred)
        config, row_count = self.config, rows.models.labelled_count
        share = config.residual_share * row_count / (row_count + config.residual_rows)
        scores += np.float32(share) * (rows.models.graph @ (targets.centred - scores))
        scores += targets.class_means
        # Balancing stops a class that shrinks in one round from shrinking further in the next.
        sizes = targets.class_sizes
        balance = np.asarray((sizes.mean() + 1) / (sizes + 1), np.float32)
        fit.coefficients["ridge_weights"] = weights * balance
        fit.coefficients["ridge_intercept"] = targets.class_means * balance
        return Output(self.convert_scores(scores * balance), scores)

    def predict(self, rows: NewRows, fits: Sequence[Fit]) -> list[Output]:
        assert rows.features
        weights = np.hstack([fit.coefficients["ridge_weights"] for fit in fits])
        scores = rows.features.references.kernel_basis.project(rows.features.scaled, weights)
        scores += np.hstack([fit.coefficients["ridge_intercept"] for fit in fits])
        return [Output(self.convert_scores(part), part) for part in np.hsplit(scores, len(fits))]


class DiscriminantSource(LogitSource):
    """Linear discriminant analysis."""

    name, leaks_labels = "discriminant", True

    def fit_predict(self, rows: TrainingRows, targets: Targets, fit: Fit) -> Output:
        assert rows.models
        scores, weights = rows.models.linear_ridge.fit_predict(targets.centred)
        mixing, intercept = derive_discriminant(targets.values.T @ scores, targets.class_sizes)
        fit.coefficients["discriminant_weights"] = weights @ mixing
        fit.coefficients["discriminant_intercept"] = intercept
        return Output(scores @ mixing + intercept)

    def predict(self, rows: NewRows, fits: Sequence[Fit]) -> list[Output]:
        assert rows.features
        basis, scaled = rows.features.references.linear_basis, rows.features.scaled
        return [
            Output(
                basis.project(scaled, fit.coefficients["discriminant_weights"])
                + fit.coefficients["discriminant_intercept"]
            )
            for fit in fits
        ]


class NeighbourSource(LogitSource):
    """A distance-weighted vote of the nearest neighbours."""

    name = "neighbours"

    def fit_predict(self, rows: TrainingRows, targets: Targets, fit: Fit) -> Output:
        assert rows.models
        voter_targets = targets.values[rows.models.references.voter_rows]
        fit.coefficients["voter_labels"] = voter_targets.argmax(1)
        return self._convert_votes(rows.models.graph @ targets.values, fit)

    def predict(self, rows: NewRows, fits: Sequence[Fit]) -> list[Output]:
        assert rows.features
        (indices, distances), outputs = rows.features.neighbours, []
        for fit in fits:
            if (labels := rows.features.neighbour_labels) is None:
                labels = fit.coefficients["voter_labels"]
            by_label = Neighbours(labels[indices].clip(0), distances)
            class_count = fit.outputs[RidgeSource.name].logits.shape[1]
            votes = weigh_neighbours(by_label, np.isfinite(distances), class_count, self.config)
            outputs.append(self._convert_votes(votes.toarray(), fit))
        return outputs

    def _convert_votes(self, votes: np.ndarray, fit: Fit) -> Output:
        """Use the ridge's scores for a row that has no voter, as happens among copies: all-zero
        votes would only flatten the blend."""
        votes += (1 - votes.sum(1, keepdims=True)) * fit.outputs[RidgeSource.name].scores
        return Output(self.convert_scores(votes))


class FixedSource(LogitSource):
    """A source with no coefficients, which scores fitted rows and new ones alike."""

    @abstractmethod
    def compute_logits(self, rows: TrainingRows | NewRows, fit: Fit) -> np.ndarray:
        """Return the logits, of the shape (N, classes)."""

    def fit_predict(self, rows: TrainingRows, targets: Targets, fit: Fit) -> Output:
        return Output(self.compute_logits(rows, fit))

    def predict(self, rows: NewRows, fits: Sequence[Fit]) -> list[Output]:
        return [Output(self.compute_logits(rows, fit)) for fit in fits]


class ProbabilitySource(FixedSource):
    """The user's out-of-sample probabilities, which estimate the noisy label as the ridge does."""

    name = "probabilities"

    def compute_logits(self, rows: TrainingRows | NewRows, fit: Fit) -> np.ndarray:
        assert rows.probabilities is not None
        return self.convert_scores(rows.probabilities)


class LogProbabilitySource(FixedSource):
    """The same probabilities without `score_floor`, which hides differences among small ones."""

    name = "log_probabilities"

    def compute_logits(self, rows: TrainingRows | NewRows, fit: Fit) -> np.ndarray:
        assert rows.probabilities is not None
        return np.asarray(np.log(rows.probabilities + MIN_PROBABILITY**0.5))


@dataclass(frozen=True, kw_only=True)
class OrdinalSource(FixedSource):
    """The negative squared distance of each class from the expected grade under source `base`."""

    name = "ordinal"
    base: str

    def compute_logits(self, rows: TrainingRows | NewRows, fit: Fit) -> np.ndarray:
        probabilities = softmax(fit.outputs[self.base].logits)
        grades = np.arange(probabilities.shape[1], dtype=np.float32)
        return np.asarray(-((grades - (probabilities @ grades)[:, None]) ** 2))


@dataclass(frozen=True, kw_only=True)
class ZeroShotSource(FixedSource):
    """The similarity of the features to each class's embedding."""

    name = "zero_shot"
    classifier: ZeroShot

    def correct_labels(self, rows: TrainingRows, labels: np.ndarray) -> np.ndarray:
        assert rows.models
        return correct_blocks(self.classifier, rows.models.features, labels)

    def compute_logits(self, rows: TrainingRows | NewRows, fit: Fit) -> np.ndarray:
        if isinstance(rows, TrainingRows):
            assert rows.models
            return self.classifier.compute_logits(rows.models.features)
        assert rows.features
        return self.classifier.compute_logits(rows.features.scaled)


def list_sources(
    config: AuditConfig,
    *,
    has_probabilities: bool,
    is_ordered: bool,
    zero_shot: ZeroShot | None = None,
) -> list[LogitSource]:
    """Return the sources of an audit. The first one sets the scale of the others' logits.

    A stored audit has one weight for each source, in this order. So the condition for a new source
    must be false for the audits that were stored without it.
    """
    ridge_share, discriminant_share, neighbour_share = config.classifier_shares
    sources: list[LogitSource]
    if has_probabilities:
        sources = [
            ProbabilitySource(config, ridge_share),
            LogProbabilitySource(config, discriminant_share + neighbour_share, is_evidence=False),
        ]
    else:
        sources = [
            RidgeSource(config, ridge_share),
            # Each row's label leaks slightly into its logits, which adds up over many classes.
            DiscriminantSource(config, discriminant_share, is_evidence=False),
            NeighbourSource(config, neighbour_share),
        ]
    if is_ordered:  # On the discriminant, it inherits that leakage.
        share, base = config.ordinal_share, sources[1].name
        sources.append(OrdinalSource(config, share, is_evidence=has_probabilities, base=base))
    if zero_shot:
        sources.append(ZeroShotSource(config, zero_shot.share, classifier=zero_shot))
    return sources


def fit_sources(
    sources: Sequence[LogitSource], rows: TrainingRows, targets: Targets
) -> tuple[list[np.ndarray], Coefficients]:
    """Return each source's held-out logits, and the coefficients of them all."""
    fit = Fit()
    for source in sources:
        fit.outputs[source.name] = source.fit_predict(rows, targets, fit)
    return [output.logits for output in fit.outputs.values()], fit.coefficients


def predict_sources(
    sources: Sequence[LogitSource], rows: NewRows, coefficients: Sequence[Coefficients]
) -> list[list[np.ndarray]]:
    """Return, for each item of `coefficients`, each source's logits."""
    fits = [Fit(item) for item in coefficients]
    for source in sources:
        for fit, output in zip(fits, source.predict(rows, fits), strict=True):
            fit.outputs[source.name] = output
    return [[output.logits for output in fit.outputs.values()] for fit in fits]
