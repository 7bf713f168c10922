"""Each annotator's confusion matrix, and the posterior given their votes. The model is Dawid and
Skene's (1979), with the audit's posterior as each image's prior."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from coteach.auditing.arrays import MIN_PROBABILITY, softmax, sum_by_label
from coteach.auditing.em import ObservedLabels
from coteach.auditing.spot_check import Interval, compute_wilson_interval

EM_STEP_COUNT = 40
PRIOR_VOTES = 20  # The weight of an annotator's overall accuracy in each of their classes.
CONFUSION_COUNT = 3


class AnnotatorSkill(NamedTuple):
    annotator: Any
    vote_count: int
    accuracy: Interval
    # (true class, their label, expected count), by descending count
    confusions: list[tuple[Any, Any, int]]


class Annotations(NamedTuple):
    """Votes by named annotators. Each array has one entry for each vote."""

    rows: np.ndarray
    annotators: np.ndarray  # indices into `names`
    labels: np.ndarray
    names: list[Any]

    @classmethod
    def collect(cls, votes: Sequence[tuple[int, Any, int]]) -> Self:
        rows, annotators, labels = zip(*votes, strict=True)
        indices = {name: index for index, name in enumerate(dict.fromkeys(annotators))}
        numbers = np.array([indices[name] for name in annotators])
        return cls(np.array(rows), numbers, np.array(labels), list(indices))

    def count_confusions(self, posterior: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (annotator, label) pairs that occur, each vote's pair index, and for each pair
        the expected count of each true class."""
        class_count = posterior.shape[1]
        codes, inverse = np.unique(self.annotators * class_count + self.labels, return_inverse=True)
        entries = np.ones(len(inverse), np.float32), (inverse, self.rows)
        counts = sparse.csr_array(entries, (len(codes), len(posterior))) @ posterior
        return np.stack(np.divmod(codes, class_count)), inverse, counts


def weigh_votes(
    posterior: np.ndarray, pred_probs: np.ndarray, observed: ObservedLabels, votes: Annotations
) -> np.ndarray:
    """Return the posterior given all votes. In `posterior`, the majority label's likelihood is
    replaced by that of each vote under its annotator's confusion matrix."""
    (row_count, class_count), given = posterior.shape, observed.given
    by_majority = sum_by_label(posterior, given, class_count) + 1 / class_count
    by_majority /= by_majority.sum(0)
    log_prior = np.log(posterior + MIN_PROBABILITY)
    voted = np.unique(votes.rows[given[votes.rows] >= 0])
    log_prior[voted] -= np.log(by_majority)[given[voted]]
    # The division leaves some bias towards the majority, so rows with several votes use `logits`.
    has_several = np.bincount(votes.rows, minlength=row_count) > 1
    logits, scale = np.log(pred_probs[has_several] + MIN_PROBABILITY), 1.0
    for _ in range(EM_STEP_COUNT):
        scale = _refine_scale(scale, logits, posterior[has_several])
        log_prior[has_several] = scale * logits
        (annotators, labels), pairs, counts = votes.count_confusions(posterior)
        totals = sum_by_label(counts, annotators, len(votes.names))  # (annotators, true class)
        correct = np.bincount(annotators, counts[np.arange(len(labels)), labels])
        accuracies = ((correct + 2) / (totals.sum(1) + 3))[annotators]
        # The prior: their overall accuracy, and mistakes distributed as those of all annotators.
        flips = sum_by_label(counts, labels, class_count) + 1 / class_count
        np.fill_diagonal(flips, 0)
        expected = (flips / flips.sum(0))[labels] * (1 - accuracies[:, None])
        expected[np.arange(len(labels)), labels] = accuracies
        likelihood = (counts + PRIOR_VOTES * expected) / (totals[annotators] + PRIOR_VOTES)
        entries = np.ones(len(pairs), np.float32), (votes.rows, pairs)
        evidence = sparse.csr_array(entries, (row_count, len(labels))) @ np.log(likelihood)
        posterior = observed.impose_reviews(softmax(log_prior + evidence.astype(np.float32)))
    return posterior


def _refine_scale(scale: float, logits: np.ndarray, targets: np.ndarray) -> float:
    """Take one Newton step on the classifier's inverse temperature, which is identifiable from rows
    with several votes."""
    probabilities = softmax(scale * logits)
    centred = logits - (probabilities * logits).sum(1, keepdims=True)
    step = (targets * centred).sum() / ((probabilities * centred**2).sum() + 1)
    return float(np.clip(scale + step, scale / 2, min(2 * scale, 1)))


def summarise_annotators(
    posterior: np.ndarray, votes: Annotations, classes: Sequence[Any]
) -> list[AnnotatorSkill]:
    """Return each annotator's skill, sorted by ascending accuracy."""
    (annotators, labels), _, counts = votes.count_confusions(posterior)
    skills, vote_counts = [], np.bincount(votes.annotators).tolist()
    edges = np.searchsorted(annotators, np.arange(len(votes.names) + 1))
    for name, vote_count, start, stop in zip(
        votes.names, vote_counts, edges, edges[1:], strict=False
    ):
        mistakes, own = counts[start:stop].copy(), (np.arange(stop - start), labels[start:stop])
        accuracy = compute_wilson_interval(min(float(mistakes[own].sum()), vote_count), vote_count)
        mistakes[own] = 0
        largest = np.argsort(-mistakes.ravel(), kind="stable")[:CONFUSION_COUNT]
        confusions = [
            (classes[true], classes[labels[start + pair]], count)
            for pair, true in zip(*np.unravel_index(largest, mistakes.shape), strict=True)
            if (count := round(float(mistakes[pair, true])))
        ]
        skills.append(AnnotatorSkill(name, vote_count, accuracy, confusions))
    return sorted(skills, key=lambda skill: skill.accuracy.estimate)
