"""`Run.evaluate`: a run on labelled data, alone or beside another."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coteach.data.dataset import (
    Dataset,
    Skipped,
    adopt_classes,
    build_dataset,
    check_mostly_readable,
)
from coteach.data.digests import add_digests
from coteach.data.listing import ReadOptions
from coteach.decisions.images import ImageIndex
from coteach.decisions.log import DecisionLog
from coteach.decisions.resolution import Resolver, apply_resolution
from coteach.errors import CoteachError, UnreadableImageError, build_unknown_name_error
from coteach.pipeline.evaluate import Evaluation, Mistake, compare_runs
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.read import Data, read_data, select_evaluation_rows
from coteach.pipeline.targets import Correctness
from coteach.storage.migrations.images import read_run_images
from coteach.storage.reading import check_unchanged


class _Outcome(NamedTuple):
    dataset: Dataset  # under the run's classes
    predicted: np.ndarray
    correctness: Correctness
    mistakes: list[Mistake]
    is_leak: np.ndarray
    skipped: list[Skipped]


def evaluate_run(
    predictors: tuple[Predictor, Predictor | None],
    data: Data,
    options: ReadOptions,
    split: str | None,
    device: str,
    log: DecisionLog,
) -> Evaluation:
    if split not in (None, "train", "val", "test"):
        raise build_unknown_name_error("split", str(split), ["train", "val", "test"])
    predictor, other = predictors
    record = predictor.record
    if other and other.record.is_multi_label != record.is_multi_label:
        raise CoteachError("one of the runs predicts tags, and the other one class")
    listing, digests = add_digests(select_evaluation_rows(read_data(data, options), split))
    images = ImageIndex.from_listing(listing)
    listing = apply_resolution(listing, Resolver(log, images).resolve(), images)
    dataset = build_dataset(replace(listing, is_ordered=record.data.is_ordered), digests.unreadable)
    if not dataset.skipped and not (dataset.splits["test"].labels >= 0).any():
        raise CoteachError(
            f"{listing.path} has no labelled images{f' in {split}' if split else ''}; "
            "pass a table, or the directory that holds the class directories"
        )
    outcome = _predict_labels(predictor, dataset, device)
    result = predictor.target.score(outcome.dataset, "test", outcome.predicted, outcome.is_leak)
    result["skipped"], result["mistakes"] = len(outcome.skipped), outcome.mistakes
    if other:
        baseline = _predict_labels(other, dataset, device)
        is_unseen = outcome.correctness.is_scored & ~outcome.is_leak & ~baseline.is_leak
        if not is_unseen.any():
            raise CoteachError(
                "one of the runs has trained on each of these images; compare them on others"
            )
        result["difference"] = compare_runs(
            *(o.correctness.is_right[is_unseen] for o in (outcome, baseline))
        )
    return result


def _predict_labels(predictor: Predictor, dataset: Dataset, device: str) -> _Outcome:
    dataset = adopt_classes(dataset, predictor.record.classes)
    samples, skipped = dataset.splits["test"], list(dataset.skipped)
    target, names = predictor.target, [*dataset.classes, *dataset.unseen]
    predicted, verdicts = target.allocate_predictions(len(samples)), {}
    for index, output in enumerate(predictor.predict(samples.sources, device)):
        if isinstance(output, UnreadableImageError):
            skipped.append(Skipped(samples.names[index], str(output)))
        else:
            predicted[index] = target.reduce_outputs(output.probabilities)
            verdicts[index] = target.decide(output.probabilities, predictor.record.classes)
    is_scored, is_right = correctness = target.judge(dataset, "test", predicted)
    check_mostly_readable(skipped, int(is_scored.sum()))
    check_unchanged(predictor.directory, predictor.record)
    is_leak = read_run_images(predictor.directory, predictor.record).find_leaks(samples.rows)
    mistakes = [
        Mistake(
            image=samples.names[row],
            label=names[samples.labels[row]],
            predicted=verdicts[row].label,
            confidence=verdicts[row].confidence,
        )
        for row in np.flatnonzero(is_scored & ~is_right).tolist()
    ]
    mistakes.sort(key=lambda mistake: -mistake["confidence"])
    return _Outcome(dataset, predicted, correctness, mistakes, is_leak, skipped)
