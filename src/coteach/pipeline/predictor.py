"""A run's model, ready to run. On a CPU this imports no torch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from coteach.config.runtime import Runtime, resolve_runtime
from coteach.data.sources import Source
from coteach.errors import (
    CoteachError,
    UnreadableImageError,
    summarise_error,
)
from coteach.files import hash_file
from coteach.inference.engines import (
    JOINED_OUTPUT,
    Engine,
    OnnxEngine,
    append_output,
    run_inference,
)
from coteach.storage import schema
from coteach.storage.reading import check_unchanged
from coteach.storage.record import Record

if TYPE_CHECKING:
    import torch

    from coteach.auditing.outliers import OutlierModel
    from coteach.features.extractor import Extractor
    from coteach.models.network import Ensemble
    from coteach.pipeline.targets import ClassTarget, TagTarget


class ModelOutput(NamedTuple):
    probabilities: np.ndarray
    outlier_score: float | None


class Predictor:
    def __init__(self, directory: Path, record: Record) -> None:
        if record.model is None:
            raise CoteachError(f"{directory} is an audit, which has no model; use train for one")
        self.directory, self.record, self.spec = directory, record, record.model
        self.preprocessing = record.preprocessing.to_preprocessing()
        self._engines: dict[tuple[Runtime, int], Engine] = {}

    @functools.cached_property
    def target(self) -> "ClassTarget | TagTarget":
        from coteach.pipeline.targets import get_target

        return get_target(self.spec)

    def predict(
        self, sources: Sequence[Source | bytes], device: str
    ) -> Iterator[ModelOutput | UnreadableImageError]:
        engine, class_count = self.get_engine(device, len(sources)), len(self.record.classes)
        compute_scores = None
        if self.record.outlier_threshold is not None and not isinstance(engine, OnnxEngine):
            compute_scores = self._load_novelty_function()

        def split_output(output: np.ndarray) -> ModelOutput:
            rest, predicted = output[class_count:], output[None, :class_count].argmax(1)
            scores = compute_scores(rest[None], predicted) if compute_scores else rest
            return ModelOutput(output[:class_count], float(scores[0]) if len(scores) else None)

        return (
            outcome if isinstance(outcome, UnreadableImageError) else split_output(outcome)
            for outcome in run_inference(engine, self.preprocessing, sources, "Predicting")
        )

    def load_outlier_model(self) -> "OutlierModel | None":
        """That of a frozen model's scaled features."""
        from coteach.pipeline.reference import load_auditor

        if self.record.outlier_threshold is None:
            return None
        return load_auditor(self.directory, self.record).get_outlier_model()

    def _load_novelty_function(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        from coteach.auditing.archive import read_archive
        from coteach.auditing.outliers import NoveltyModel

        if self.spec.mode == "finetune":
            return read_archive(self.directory / schema.NOVELTY, NoveltyModel).compute_scores
        outliers = self.load_outlier_model()
        assert outliers is not None
        return outliers.compute_novelty

    def restore_heads(self, extractor: "Extractor") -> "Ensemble":
        from coteach.models.restore import restore_heads

        weights = self.record.k_star, self.directory / schema.WEIGHTS
        return restore_heads(self.spec, extractor.width, extractor.measured_width, *weights)

    def restore_module(self) -> "torch.nn.Module":
        import torch

        from coteach.features.extractor import build_extractor
        from coteach.models.restore import restore_fine_tuned, restore_heads
        from coteach.storage.plan import read_plan

        record, spec, size = self.record, self.spec, self.preprocessing.size
        check_unchanged(self.directory, record)
        weights = record.k_star, self.directory / schema.WEIGHTS
        if spec.mode == "finetune":
            return restore_fine_tuned(spec, record.architecture, size, *weights)
        features = build_extractor(read_plan(self.directory, record)).load_module()
        heads = restore_heads(spec, features.width, features.measured_width, *weights)
        return torch.nn.Sequential(features.module, heads).eval()

    def verify_graph(self) -> Path:
        """The path of `model.onnx`, once its files match their recorded digests."""
        record = self.record
        check_unchanged(self.directory, record)
        if record.graph_sha256 is None:
            raise CoteachError(
                f"{record.architecture} cannot be converted to ONNX; use Run.module()"
            )
        digests = {schema.GRAPH: record.graph_sha256, schema.GRAPH_DATA: record.graph_data_sha256}
        for name, expected in digests.items():
            if expected and (actual := hash_file(self.directory / name)) != expected:
                raise CoteachError(
                    f"{self.directory / name} is {'damaged' if actual else 'missing'}"
                )
        return self.directory / schema.GRAPH

    def get_engine(self, device: str, image_count: int) -> Engine:
        runtime = resolve_runtime(device)
        key = runtime, min(image_count, runtime.thread_count)
        if key not in self._engines:
            uses_graph = runtime.device == "cpu" and self.record.graph_sha256 is not None
            self._engines[key] = (
                self._load_graph(runtime, image_count) if uses_graph else self._load_module(runtime)
            )
        return self._engines[key]

    def _load_module(self, runtime: Runtime) -> Engine:
        from coteach.models.hardware import choose_inference_precision, get_torch_device
        from coteach.models.restore import WithFeatures
        from coteach.models.torch_engine import TorchEngine

        chosen, module = get_torch_device(runtime), self.restore_module()
        precision = choose_inference_precision(chosen)
        has_score = self.record.outlier_threshold is not None
        return TorchEngine(WithFeatures(module) if has_score else module, chosen, precision)

    def _load_graph(self, runtime: Runtime, image_count: int) -> Engine:
        path, has_score = self.verify_graph(), self.record.outlier_threshold is not None
        try:
            graph = append_output(path.read_bytes(), JOINED_OUTPUT) if has_score else path
            engine = OnnxEngine(graph, image_count, runtime.thread_count)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise CoteachError(f"cannot load {path}: {summarise_error(error)}") from error
        image_size = engine.session.get_inputs()[0].shape[1]
        class_count = engine.session.get_outputs()[0].shape[1]
        if image_size != self.preprocessing.size or (
            isinstance(class_count, int) and class_count != len(self.record.classes)
        ):
            raise CoteachError(
                f"{self.directory / schema.RECORD} is damaged: it does not fit the model"
            )
        return engine
