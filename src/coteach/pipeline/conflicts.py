"""One verdict for each set of duplicates whose labels conflict."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec import structs

from coteach.auditing.fitted import SampleScores
from coteach.data.dataset import Dataset
from coteach.pipeline.duplicates import Duplicates
from coteach.pipeline.scoring import SplitScores

Member = tuple[str, int]  # a split, and an index into its scores


def reconcile_conflicts(
    dataset: Dataset,
    by_split: Mapping[str, SplitScores],
    duplicates: Duplicates,
    known_posteriors: Mapping[int, np.ndarray],
) -> dict[str, SplitScores]:
    """Each image is scored without its duplicates, so their suggestions can contradict each other.

    A set with several suggestions takes the mean posterior of its training members, so that no val
    or test label informs a training image. Reviewed members outrank the others.

    Args:
        known_posteriors: By row of all the splits, the reference run's posterior for a copy that
            it has under another label.
    """
    if not duplicates.is_conflict.any():
        return dict(by_split)
    scores = {split: SampleScores(*map(np.copy, s.scores)) for split, s in by_split.items()}
    labels = {split: dataset.splits[split].labels[s.rows] for split, s in by_split.items()}
    trusted = {split: dataset.splits[split].trusted[s.rows] for split, s in by_split.items()}
    positions = dataset.divide_by_split(np.arange(dataset.used))

    def impose_posterior(member: Member, posterior: np.ndarray) -> None:
        split, index = member
        if not trusted[split][index]:
            result, label, best = scores[split], labels[split][index], posterior.argmax()
            result.posterior[index], result.suggested[index] = posterior, best
            if label >= 0:
                result.p_wrong[index], result.suspect[index] = 1 - posterior[label], label != best

    sets: dict[int, list[Member]] = defaultdict(list)
    for split, judged in by_split.items():
        rows = positions[split][judged.rows]
        for index in np.flatnonzero(duplicates.is_conflict[rows]).tolist():
            if (posterior := known_posteriors.get(rows[index])) is not None:
                impose_posterior((split, index), posterior)
            if (set_id := duplicates.set_ids[rows[index]]) >= 0:
                sets[set_id].append((split, index))
    for members in sets.values():
        # Near-duplicates whose labels all look right may really differ.
        digests = {dataset.splits[s].rows.digests[by_split[s].rows[index]] for s, index in members}
        is_contradiction = len(digests) < len(members) or any(
            scores[s].suspect[i] for s, i in members
        )
        if is_contradiction and len({scores[s].suggested[index] for s, index in members}) > 1:
            ranks = [(split == "train", trusted[split][index]) for split, index in members]
            best_rank = max(ranks)
            voters = (m for m, rank in zip(members, ranks, strict=True) if rank == best_rank)
            posterior = np.mean([scores[split].posterior[index] for split, index in voters], axis=0)
            for member in members:
                impose_posterior(member, posterior)
    return {split: _replace_scores(judged, scores[split]) for split, judged in by_split.items()}


def _replace_scores(judged: SplitScores, scores: SampleScores) -> SplitScores:
    summary = judged.summary and structs.replace(judged.summary, suspects=int(scores.suspect.sum()))
    return judged._replace(scores=scores, summary=summary)
