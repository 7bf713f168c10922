"""The run's `model.onnx`: the graph that `predict` runs and `export` copies.

Trained weights are never lost to a failed conversion. A model without a graph predicts
through PyTorch.
"""

import json
from pathlib import Path

import msgspec
import numpy as np
import onnx
import torch

from coteach.auditing.outliers import OutlierModel
from coteach.config.settings import Settings
from coteach.config.spec import ModelSpec
from coteach.data.images import Preprocessing
from coteach.data.probes import load_probe_images
from coteach.errors import summarise_error
from coteach.exporters import onnx_file, onnx_graph
from coteach.exporters.checking import TOLERANCE
from coteach.models import graphs
from coteach.models.torch_engine import TorchEngine
from coteach.pipeline.embed import Embedding
from coteach.pipeline.fit import TrainedModel
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.record import InputShape

_CONSEQUENCE = "The run will predict through PyTorch, and cannot be exported."


def prepare_template(settings: Settings) -> bytes | None:
    """The graph for a fine-tuned backbone's weights. Built before training, to warn early."""
    if settings.mode != "finetune":
        return None
    from coteach.models.backbones import get_architecture, get_default_image_size

    name, size = settings.get_backbone_and_size()
    try:
        return onnx_graph.load_template(
            get_architecture(name), size or get_default_image_size(name)
        )
    except graphs.OnnxExportError as error:
        logger.warning(f"Warning: {error}. {_CONSEQUENCE}")
        return None


def write_graph(
    path: Path,
    trained: TrainedModel,
    classes: list[str],
    embedding: Embedding | None,
    template: bytes | None,
    outliers: OutlierModel | None,
) -> None:
    ensemble = trained.fit.model
    if trained.fit.spec.mode == "frozen":
        assert embedding is not None
        try:
            graph = onnx_graph.build_frozen_graph(
                embedding.extractor.get_graph(), ensemble, outliers
            )
        except graphs.OnnxExportError as error:
            logger.warning(f"Warning: {error}. {_CONSEQUENCE}")
            return
        _write_with_metadata(graph, path, trained, classes)
    elif template:
        graph = onnx_graph.build_finetuned_graph(template, ensemble, trained.fit.novelty)
        _write_with_metadata(graph, path, trained, classes)
        if problem := _find_discrepancy(path, trained):
            logger.warning(f"Warning: the ONNX graph is unusable ({problem}). {_CONSEQUENCE}")
            path.unlink()
            schema.get_external_data_path(path).unlink(missing_ok=True)


def build_metadata(
    classes: list[str], shape: Preprocessing, k_star: int, spec: ModelSpec
) -> dict[str, object]:
    preprocessing = msgspec.to_builtins(InputShape.from_preprocessing(shape))
    tags = {"independent_outputs": True, "thresholds": spec.thresholds} if spec.thresholds else {}
    return {"classes": classes, "preprocessing": preprocessing, "k_star": k_star, **tags}


def _write_with_metadata(
    graph: onnx.ModelProto, path: Path, trained: TrainedModel, classes: list[str]
) -> None:
    ensemble = trained.fit.model
    metadata = build_metadata(classes, trained.preprocessing, ensemble.k_star, trained.fit.spec)
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    weight_bytes = sum(tensor.nbytes for tensor in ensemble.state_dict().values())
    onnx_file.write_model(graph, path, weight_bytes > graphs.MAX_EMBEDDED_BYTES)


def _find_discrepancy(path: Path, trained: TrainedModel) -> str:
    reference = TorchEngine(trained.fit.model, torch.device("cpu"), "float32")
    pixels = load_probe_images(trained.preprocessing.size)
    expected = np.concatenate([reference(image[None]) for image in pixels])
    try:
        actual = onnx_file.compute_probabilities(path, pixels)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return summarise_error(error)
    is_equal = np.allclose(actual, expected, atol=TOLERANCE)
    return "" if is_equal else "its output differs from PyTorch's"
