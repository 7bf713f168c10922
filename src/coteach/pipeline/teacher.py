"""A finished run as a teacher: its labels for more images, and its figures beside a student's."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from coteach.data.dataset import build_dataset, check_mostly_readable, sort_rows
from coteach.data.digests import add_digests
from coteach.data.images import Preprocessing
from coteach.data.labels import ClassMatcher
from coteach.data.listing import Listing
from coteach.data.sources import Source
from coteach.errors import CoteachError, UnreadableImageError, format_parameter
from coteach.exporters.onnx_file import measure_exported_bytes
from coteach.inference.engines import OnnxEngine
from coteach.loaders.decoding import decode_item
from coteach.pipeline.analysis import Analysis
from coteach.pipeline.evaluate import compare_runs
from coteach.pipeline.fit import TrainedModel
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.student import UnlabelledImages
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.record import DistillationSummary, ModelFigures

TIMED_IMAGE_COUNT = 20


@dataclass(frozen=True)
class Teacher:
    predictor: Predictor
    analysis: Analysis  # with the teacher's plan
    device: str

    def label_images(self, listing: Listing) -> UnlabelledImages:
        """Ignores the labels of `listing`, and leaves out the images of the run's own splits."""
        listing, digests = add_digests(listing)
        dataset = build_dataset(sort_rows(listing), digests.unreadable)
        check_mostly_readable(dataset.skipped, dataset.used)
        known = set(self.analysis.prepared.listing.rows.digests)
        by_digest = {r.digest: r.source for s in dataset.splits.values() for r in s.rows}
        by_digest = {digest: source for digest, source in by_digest.items() if digest not in known}
        if not by_digest:
            raise CoteachError(f"{format_parameter('unlabelled')} has no image that the run lacks")
        assert self.analysis.embedding is not None
        sources, keys = list(by_digest.values()), list(by_digest)
        features = self.analysis.embedding.extractor.extract_features(sources, keys)
        rows = [row for row in range(len(sources)) if row not in features.unreadable]
        if skipped_count := len(dataset.skipped) + len(features.unreadable):
            logger.warning(f"Skipped {skipped_count:,} unlabelled images that cannot be read.")
        sources, values = [sources[row] for row in rows], features.values[rows]
        probabilities = self._predict(sources, values)
        if not self.predictor.spec.thresholds:  # A class that is gone took its share with it.
            probabilities /= probabilities.sum(1, keepdims=True)
        return UnlabelledImages(sources, [keys[row] for row in rows], values, probabilities)

    def __post_init__(self) -> None:
        tags = self.analysis.dataset.tags
        if tags and tags != self.predictor.record.classes:
            raise CoteachError(
                "the data's tags are no longer those of the run; train it again first"
            )

    def compare_student(
        self, trained: TrainedModel, graph_path: Path, unlabelled_count: int
    ) -> DistillationSummary:
        analysis, split = self.analysis, trained.scored_split
        assert analysis.features is not None
        dataset, targets = analysis.dataset, [self.predictor.target, trained.target]
        is_leak = analysis.duplicates.get_leak_mask(dataset, split)
        rows = np.flatnonzero(
            trained.target.judge(dataset, split, trained.predicted).is_scored & ~is_leak
        )
        if len(rows):
            outputs = self._predict(
                dataset.splits[split].sources, analysis.features.features[split]
            )
            predictions = [targets[0].reduce_outputs(outputs), trained.predicted]
        else:  # The teacher has trained on these rows, and the audit's classifiers have not.
            split, student = "train", trained.target.allocate_predictions(len(dataset.train))
            rows = np.array([r for r in trained.fit.held_out_predicted if r < len(student)], int)
            for row in rows.tolist():
                student[row] = trained.fit.held_out_predicted[row]
            predictions = [analysis.get_held_out_predictions(), student]
        is_teacher_right, is_student_right = (
            target.judge(dataset, split, predicted).is_right[rows]
            for target, predicted in zip(targets, predictions, strict=True)
        )
        timed = analysis.dataset.train.sources[
            :: 1 + len(analysis.dataset.train) // TIMED_IMAGE_COUNT
        ]
        teacher_graph = self.predictor.directory / schema.GRAPH
        return DistillationSummary(
            str(self.predictor.directory),
            _measure_model(is_teacher_right, teacher_graph, self.predictor.preprocessing, timed),
            _measure_model(is_student_right, graph_path, trained.preprocessing, timed),
            split,
            len(rows),
            compare_runs(is_student_right, is_teacher_right)["interval"] if len(rows) else None,
            unlabelled_count,
        )

    def _predict(self, sources: Sequence[Source], features: np.ndarray) -> np.ndarray:
        """The teacher's probabilities, for the classes as the decisions have since renamed them."""
        predictor, classes = self.predictor, self.analysis.dataset.outputs
        if predictor.spec.mode == "frozen":
            assert self.analysis.embedding is not None
            heads = predictor.restore_heads(self.analysis.embedding.extractor)
            with torch.inference_mode():
                probabilities = heads(torch.from_numpy(features).float()).numpy()
        else:
            probabilities = np.zeros((len(sources), len(predictor.record.classes)), np.float32)
            for row, output in enumerate(predictor.predict(sources, self.device)):
                if not isinstance(output, UnreadableImageError):
                    probabilities[row] = output.probabilities
        renames, matcher = (
            self.analysis.prepared.decisions.resolution.renames,
            ClassMatcher(classes),
        )
        result = np.full((len(sources), len(classes)), 1e-30, np.float32)
        for name, column in zip(predictor.record.classes, probabilities.T, strict=True):
            if found := matcher.find_class(renames.get(name, name)):
                result[:, classes.index(found)] += column
        return result


def _measure_model(
    is_right: np.ndarray, graph_path: Path, shape: Preprocessing, sources: Sequence[Source]
) -> ModelFigures:
    accuracy = float(is_right.mean()) if len(is_right) else None
    if not graph_path.exists():
        return ModelFigures(accuracy, None, None)
    engine, seconds = OnnxEngine(graph_path, 1, thread_count=1), []
    for source in [sources[0], *sources]:
        pixels = shape.crop_centre(decode_item(source, shape)[0])[None]
        start_time = time.perf_counter()
        engine(pixels)
        seconds.append(time.perf_counter() - start_time)
    milliseconds = 1000 * statistics.fmean(seconds[1:])  # The first call allocates memory.
    return ModelFigures(accuracy, measure_exported_bytes(graph_path) / 1e6, milliseconds)
