"""The stored state of a fitted audit, and the scoring of new rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from coteach.auditing import inputs
from coteach.auditing.arrays import join_by_label, split_by_label
from coteach.auditing.calibration import estimate_batch_shift, select_suspects
from coteach.auditing.config import AuditConfig
from coteach.auditing.feature_models import References
from coteach.auditing.known_rows import KnownRows
from coteach.auditing.neighbours import search_references
from coteach.auditing.outliers import OutlierModel
from coteach.auditing.posterior import PosteriorModel
from coteach.auditing.scaling import Scaling
from coteach.auditing.sources import NewFeatures, NewRows, list_sources
from coteach.auditing.spot_check import Interval
from coteach.auditing.zero_shot import ZeroShot
from coteach.errors import CoteachError


class SampleScores(NamedTuple):
    """The result of `LabelAuditor.score_samples`, with one entry for each row.

    Attributes:
        p_wrong: The probability that the label is wrong; NaN for an unlabelled row.
        suspect: Whether to review the label, chosen for the best expected F1.
        suggested: The label, or for a suspect or unlabelled row the likeliest other class.
        predicted: The class that the features alone predict.
        outlier_score: The distance from every class, in robust standard deviations.
        posterior: (rows, classes): the probability of each true class.
        copy_of: The index of a fitted row that is a near-duplicate, or −1.
    """

    p_wrong: np.ndarray
    suspect: np.ndarray
    suggested: np.ndarray
    predicted: np.ndarray
    outlier_score: np.ndarray
    posterior: np.ndarray
    copy_of: np.ndarray


@dataclass(frozen=True)
class RowFindings:
    """The results for each row, with classes as indices."""

    labels: np.ndarray
    log_odds: np.ndarray  # that the label is wrong
    alternatives: np.ndarray  # the most probable class other than the label
    predicted: np.ndarray
    outlier_scores: np.ndarray

    def flag_rows(self, p_wrong: np.ndarray, config: AuditConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the suspects, and each row's suggested class."""
        is_suspect = select_suspects(p_wrong, config.min_suspect_probability)
        return is_suspect, np.where(is_suspect | (self.labels < 0), self.alternatives, self.labels)


@dataclass(frozen=True)
class FittedAudit:
    """Field names, here and in the fields' types, are the stored keys."""

    config: AuditConfig
    classes: np.ndarray
    is_ordered: bool
    offset: np.ndarray | None  # subtracted before scaling
    scaling: Scaling | None
    references: References | None  # None if the user's probabilities replace the classifiers
    outliers: OutlierModel | None
    model: PosteriorModel
    rows: RowFindings
    noise_interval: Interval
    given_noise_rate: float  # before any review or votes: the prior for a new label
    held_out_accuracy: float
    informed: bool
    trusted: np.ndarray  # reviewed before `fit`
    reviewed: np.ndarray  # by `update`
    zero_shot: ZeroShot | None = None
    name_matches: dict[int, int] = field(default_factory=dict)

    def score_samples(self, features: Any, labels: Any, probabilities: Any) -> SampleScores:
        references, config = self.references, self.config
        row_count, scaled = None if labels is None else len(labels), np.empty((0, 0), np.float32)
        if self.scaling and (references or features is not None):
            matrix = inputs.convert_matrix(features, "features", row_count, len(self.scaling.mean))
            scaled = self.scaling.transform(inputs.remove_offset(matrix, self.offset))
            row_count = len(scaled)
        if references:
            if probabilities is not None:
                raise CoteachError(
                    "this auditor was fitted without probabilities, so it takes none"
                )
            neighbours = search_references(scaled, references.voters.astype(np.float32))
            known = KnownRows(references.voters, references.voter_rows, references.copy_whitening)
            copy_of = known.find_copies(scaled, neighbours, config)
            new_rows = NewRows(NewFeatures(scaled, references, neighbours))
        else:
            probabilities = inputs.convert_probabilities(
                probabilities, row_count, len(self.classes)
            )
            copy_of = np.full(len(probabilities), -1)
            new_rows = NewRows(probabilities=probabilities)

        labels = np.full(len(copy_of), None) if labels is None else labels
        labels = inputs.encode_labels(labels, self.classes)[0]
        sources = list_sources(
            config,
            has_probabilities=not references,
            is_ordered=self.is_ordered,
            zero_shot=self.zero_shot,
        )
        posterior, _, predicted = self.model.predict(sources, new_rows, labels)
        log_odds, others = split_by_label(posterior, labels)
        if self.informed:
            log_odds += estimate_batch_shift(log_odds[labels >= 0], self.given_noise_rate)
        p_wrong = np.where(labels >= 0, special.expit(log_odds), np.nan)
        outlier_scores = np.zeros(len(labels), np.float32)
        if self.outliers and len(scaled):
            outlier_scores = self.outliers.compute_scores(
                scaled, np.where(labels >= 0, labels, predicted)
            )
        rows = RowFindings(labels, log_odds, others.argmax(1), predicted, outlier_scores)
        is_suspect, suggested = rows.flag_rows(p_wrong, config)
        classes, posterior = self.classes, join_by_label(p_wrong, others, labels)
        return SampleScores(
            p_wrong,
            is_suspect,
            classes[suggested],
            classes[predicted],
            outlier_scores,
            posterior,
            copy_of,
        )
