"""The audit of a set of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from coteach.auditing import inputs
from coteach.auditing.annotators import (
    Annotations,
    AnnotatorSkill,
    summarise_annotators,
    weigh_votes,
)
from coteach.auditing.archive import read_archive, write_archive
from coteach.auditing.arrays import join_by_label, split_by_label
from coteach.auditing.calibration import apply_verdicts
from coteach.auditing.class_faults import ClassFault, list_class_faults
from coteach.auditing.config import DEFAULT_CONFIG, AuditConfig
from coteach.auditing.duplicates import merge_groups
from coteach.auditing.em import ObservedLabels
from coteach.auditing.fitted import FittedAudit, RowFindings, SampleScores
from coteach.auditing.fitting import AuditProblem, fit_posterior
from coteach.auditing.index import FeatureIndex
from coteach.auditing.outlier_fitting import fit_outlier_model
from coteach.auditing.outliers import OutlierModel
from coteach.auditing.posterior import PosteriorEstimate
from coteach.auditing.spot_check import Interval
from coteach.auditing.votes import apply_votes, reconcile_copies
from coteach.auditing.zero_shot import ZeroShot, fit_zero_shot
from coteach.errors import CoteachError
from coteach.files import expand_path


class LabelAuditor:
    """Estimates each sample's true class from features and noisy labels.

    Args:
        config: The model's hyperparameters.
        seed: Seeds the kernel's landmarks, and the sample that is fitted on large data.

    Attributes:
        classes_: The labels, in the order of every class axis.
        p_wrong_: The probability that each label is wrong; NaN for an unlabelled row.
        suspect_: The labels to review, chosen for the best expected F1.
        suggested_: Each row's label, or for a suspect or unlabelled row the likeliest other class.
        predicted_: The held-out prediction, from the features alone.
        outlier_score_: How far each row is from every class, in robust standard deviations.
        noise_rate_: The mean of `p_wrong_`.
        noise_interval_: That `estimate`, and the `low` and `high` rates that fit the data.
        class_reliability_: By class, from 0 to 1: how well its mistakes can be told from overlap.
        class_faults_: Labels that cannot be told apart, and blocks under the wrong label.
        name_matches_: By label, the other class whose embedding its rows match, as when two names
            are swapped.
        is_instance_dependent_: Whether the noise depends on the features as well as the class.
        held_out_accuracy_: The share of labels that strictly held-out predictions match.
        held_out_predicted_: Those predictions. It is not saved.
        informed_: False if the features do not predict the labels, so that none is flagged.
        posterior_: (N, classes): the true class, as `fit` estimated it. It is not saved.
        annotators_: Each annotator's skill, the least accurate first. It is not saved.
        groups_: An id per row, shared by a group, its copies and its scene. It is not saved.
    """

    _state: FittedAudit

    def __init__(self, config: AuditConfig = DEFAULT_CONFIG, seed: int = 0) -> None:
        self.config, self.seed = config, seed

    def fit(
        self,
        features: Any,
        labels: Any,
        groups: Any = None,
        *,
        probabilities: Any = None,
        classes: Any = None,
        class_embeddings: Any = None,
        ordered: bool = False,
        votes: Mapping[int, Sequence[int]] | None = None,
        annotations: Sequence[tuple[int, Any, Any]] = (),
        trusted: np.ndarray | None = None,
        original_labels: Any = None,
    ) -> Self:
        """Estimate which of `labels` are wrong, and set the attributes.

        Args:
            features: An (N, D) matrix. It may be None if `probabilities` is given.
            labels: N numbers or strings. None, NaN, "" or −1 marks an unlabelled row.
            groups: N values. Rows with one value are never evidence for each other's labels.
            probabilities: (N, classes), out of sample. They replace the built-in classifiers.
            classes: The classes, in order. The default is the sorted labels.
            class_embeddings: (classes, D): a unit vector for each class in the space of `features`,
                such as a CLIP model's embedding of its name. The labels decide their weight. They
                are not used beside `probabilities`.
            ordered: Whether `classes` is an ordinal scale, such as grades.
            votes: By row index, the class indices of a row that was labelled several times.
            annotations: (row index, annotator, label) for every vote, instead of `votes`.
            trusted: A boolean mask of the reviewed labels.
            original_labels: The labels before review.

        Returns:
            This auditor.

        Raises:
            CoteachError: An argument has an invalid shape or value, there are fewer than two
                classes, or all rows are in one group.
        """
        labels, classes = inputs.encode_labels(labels, classes)
        if len(classes) < 2 or (labels < 0).all():
            raise CoteachError(
                "labels has fewer than two classes; if −1 is one, list it in classes"
            )
        observed = inputs.convert_reviews(labels, classes, trusted, original_labels)
        inputs.check_votes(votes or {}, len(labels), len(classes))
        named_votes = inputs.convert_annotations(annotations, classes, len(labels))
        index, offset = self._build_index(features, probabilities, len(labels))
        groups = (
            np.arange(len(labels)) if groups is None else inputs.encode_groups(groups, "groups")
        )
        if len(groups) != len(labels):
            raise CoteachError(f"groups has {len(groups)} values for {len(labels)} rows")
        scenes = index.copies.find_scenes(labels) if index else np.arange(len(labels))
        self.groups_ = merge_groups(groups, scenes)
        if index is None or probabilities is not None:
            probabilities = inputs.convert_probabilities(probabilities, len(labels), len(classes))
        zero_shot, name_matches = None, dict[int, int]()
        if index and probabilities is None and class_embeddings is not None:
            shape = len(classes), index.scaled.shape[1]
            embeddings = inputs.convert_matrix(class_embeddings, "class_embeddings", *shape)
            zero_shot, name_matches = fit_zero_shot(index, embeddings, labels)
        problem = AuditProblem(
            index=index,
            probabilities=probabilities,
            observed=observed,
            groups=self.groups_,
            scenes=scenes,
            class_count=len(classes),
            is_ordered=ordered,
            config=self.config,
            seed=self.seed,
            zero_shot=zero_shot,
        )
        estimate, references = fit_posterior(problem)
        self.held_out_predicted_ = classes[estimate.held_out_predicted]
        outliers, outlier_scores = None, np.zeros(len(labels), np.float32)
        if index:
            outliers, outlier_scores = fit_outlier_model(
                index, labels, estimate.posterior, estimate.predicted, self.groups_, self.config
            )
        self.posterior_, interval = self._add_evidence(
            estimate, observed, named_votes or votes or {}, index
        )
        self.annotators_: list[AnnotatorSkill] = (
            summarise_annotators(self.posterior_, named_votes, classes.tolist())
            if named_votes
            else []
        )
        log_odds, others = split_by_label(self.posterior_, labels)
        rows = RowFindings(labels, log_odds, others.argmax(1), estimate.predicted, outlier_scores)
        self._state = FittedAudit(
            config=self.config,
            classes=classes,
            is_ordered=ordered,
            offset=offset,
            scaling=index.scaling if index else None,
            references=references,
            outliers=outliers,
            model=estimate.model,
            rows=rows,
            noise_interval=interval,
            given_noise_rate=estimate.noise_interval.estimate,
            held_out_accuracy=estimate.held_out_accuracy,
            informed=estimate.informed,
            trusted=observed.reviewed >= 0,
            reviewed=np.full(len(labels), -1),
            zero_shot=zero_shot,
            name_matches=name_matches,
        )
        return self.update({})

    def update(self, reviewed: Mapping[int, Any]) -> Self:
        """Apply reviews without a refit, and recalibrate the other rows' `p_wrong_`.

        Args:
            reviewed: The true label by row index. Calls accumulate, and None withdraws a review.

        Returns:
            This auditor.

        Raises:
            CoteachError: The auditor is not fitted, or a row index or a label is unknown.
        """
        state = self._get_state()
        rows, labels = state.rows, state.rows.labels
        if any(not 0 <= row < len(labels) for row in reviewed):
            raise CoteachError(f"reviewed must have row positions from 0 to {len(labels) - 1}")
        true, is_labelled = state.reviewed.copy(), labels >= 0
        values = np.array(list(reviewed.values()), object)
        true[list(reviewed)] = inputs.encode_labels(values, state.classes, "reviewed")[0]
        self._state = replace(state, reviewed=true)
        verdicts = np.where(true >= 0, true != labels, np.nan)
        if (true >= 0).any():
            verdicts[state.trusted & (true < 0)] = 0
        self.p_wrong_ = np.full(len(labels), np.nan, np.float32)
        log_odds, verdicts = rows.log_odds[is_labelled], verdicts[is_labelled]
        self.p_wrong_[is_labelled], self.noise_interval_ = apply_verdicts(
            log_odds, state.noise_interval, verdicts, labels[is_labelled]
        )
        self.suspect_, suggested = rows.flag_rows(self.p_wrong_, self.config)
        self.classes_, suggested = state.classes, np.where(true >= 0, true, suggested)
        self.suggested_, self.predicted_ = self.classes_[suggested], self.classes_[rows.predicted]
        self.outlier_score_, self.noise_rate_ = rows.outlier_scores, self.noise_interval_.estimate
        pairs, names = state.model.list_confused_pairs(), self.classes_.tolist()
        self.class_reliability_ = state.model.compute_reliabilities()
        self.class_faults_: list[ClassFault] = [
            fault._replace(label=names[fault.label], other=names[fault.other])
            for fault in list_class_faults(labels, suggested, self.suspect_, pairs, len(names))
        ]
        self.name_matches_ = {names[a]: names[b] for a, b in state.name_matches.items()}
        self.is_instance_dependent_ = state.model.pooling.dependent_weight > 0.5
        self.held_out_accuracy_, self.informed_ = state.held_out_accuracy, state.informed
        return self

    def score_samples(
        self, features: Any, labels: Any = None, *, probabilities: Any = None
    ) -> SampleScores:
        """Score rows that `fit` has not seen.

        Their noise rate may differ from that of the fitted rows. It is estimated from all the rows
        of one call.

        Args:
            features: An (M, D) matrix. It may be None if `fit` had `probabilities`.
            labels: M labels, as in `fit`. Without them, `p_wrong` is NaN.
            probabilities: (M, classes). Pass them if and only if `fit` had them.

        Returns:
            The scores of each row.

        Raises:
            CoteachError: The auditor is not fitted, or an argument does not match those of `fit`.
        """
        return self._get_state().score_samples(features, labels, probabilities)

    def get_outlier_model(self) -> OutlierModel | None:
        """Return the model that gives scaled features their outlier scores.

        Returns:
            The model, or None if `fit` had no features or fewer than 20 labelled rows.

        Raises:
            CoteachError: The auditor is not fitted.
        """
        return self._get_state().outliers

    def get_zero_shot_classifier(self) -> ZeroShot | None:
        """Return the classifier of scaled features that `class_embeddings` gave.

        Returns:
            The classifier, or None if `fit` had no embeddings or they do not predict the labels.

        Raises:
            CoteachError: The auditor is not fitted.
        """
        return self._get_state().zero_shot

    def rename_classes(self, classes: Any) -> Self:
        """Return a copy with other class names, and only the attributes that `save` stores.

        Args:
            classes: The new names, in the order of `classes_`.

        Raises:
            CoteachError: The auditor is not fitted, or `classes` has not one name for each class.
        """
        state = self._get_state()
        if len(set(classes)) != len(state.classes):
            raise CoteachError(f"classes must have {len(state.classes)} distinct values")
        return self._restore(replace(state, classes=np.array(list(classes))))

    def save(self, path: str | Path) -> None:
        """Write the auditor as one `.npz` file, with no pickle.

        Args:
            path: The file to write or replace. It holds the features of up to 20,000 rows.

        Raises:
            CoteachError: The auditor is not fitted, or its classes are neither numbers nor strings.
            OSError: The file cannot be written.
        """
        write_archive(expand_path(path), self._get_state())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read an auditor that `save` wrote.

        Args:
            path: The `.npz` file.

        Returns:
            A fitted auditor, without the attributes that are not saved.

        Raises:
            CoteachError: The file is missing, damaged, or of a newer format.
        """
        return cls._restore(read_archive(expand_path(path), FittedAudit))

    @classmethod
    def _restore(cls, state: FittedAudit) -> Self:
        auditor = cls(state.config)
        auditor._state = state
        return auditor.update({})

    def _get_state(self) -> FittedAudit:
        if not hasattr(self, "_state"):
            raise CoteachError("this LabelAuditor is not fitted; call fit first")
        return self._state

    def _build_index(
        self, features: Any, probabilities: Any, row_count: int
    ) -> tuple[FeatureIndex | None, np.ndarray | None]:
        """Return the index, and the offset that was subtracted from `features`."""
        if isinstance(features, FeatureIndex) or (features is None and probabilities is not None):
            return features, None
        matrix = inputs.convert_matrix(features, "features", row_count, None)
        offset = inputs.find_offset(matrix)
        return FeatureIndex.build(inputs.remove_offset(matrix, offset), self.config), offset

    def _add_evidence(
        self,
        estimate: PosteriorEstimate,
        observed: ObservedLabels,
        votes: Mapping[int, Sequence[int]] | Annotations,
        index: FeatureIndex | None,
    ) -> tuple[np.ndarray, Interval]:
        """Return the posterior and the current labels' noise rate, given reviews, votes and
        copies."""
        (given, reviewed), labels = observed, observed.current
        log_odds, others = split_by_label(estimate.posterior, given)
        verdicts, p_wrong = (
            np.where(reviewed >= 0, reviewed != given, np.nan),
            np.ones_like(log_odds),
        )
        p_wrong[given >= 0], interval = apply_verdicts(
            log_odds[given >= 0], estimate.noise_interval, verdicts[given >= 0], given[given >= 0]
        )
        posterior = observed.impose_reviews(join_by_label(p_wrong, others, given))
        if not isinstance(votes, Annotations):
            open_votes = {row: cast for row, cast in votes.items() if reviewed[row] < 0}
            apply_votes(posterior, open_votes, self.config.annotator_vote_weight)
        else:
            posterior = weigh_votes(posterior, estimate.pred_probs, observed, votes)
        # Skip duplicate detection for low-dimensional features, where equal rows can be unrelated.
        if index and index.copies.whitening is not None and estimate.informed:
            copies = index.copies.find_copies(labels)
            reconcile_copies(posterior, estimate.pred_probs, labels, copies)
        posterior = observed.impose_reviews(posterior)
        rate = ObservedLabels(labels, reviewed).estimate_noise_rate(posterior)
        return posterior, interval.move_to(rate)
