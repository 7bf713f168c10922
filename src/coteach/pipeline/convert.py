"""The run's `model.onnx`: the graph that `predict` runs and `export` copies.

Trained weights are never lost to a failed conversion. A model without a graph predicts
through PyTorch.
"""

import json
from pathlib import Path

import msgspec
import onnx
import torch

from coteach.auditing.outliers import OutlierModel
from coteach.config.settings import Settings
from coteach.errors import summarise_error
from coteach.exporters import onnx_file, onnx_graph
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
        graph = onnx_graph.build_finetuned_graph(template, ensemble)
        _write_with_metadata(graph, path, trained, classes)
        if problem := _find_discrepancy(path, trained):
            logger.warning(f"Warning: the ONNX graph is unusable ({problem}). {_CONSEQUENCE}")
            path.unlink()
            schema.get_external_data_path(path).unlink(missing_ok=True)


def _write_with_metadata(
    graph: onnx.ModelProto, path: Path, trained: TrainedModel, classes: list[str]
) -> None:
    ensemble, shape = trained.fit.model, trained.preprocessing
    metadata = {
        "classes": classes,
        "preprocessing": msgspec.to_builtins(InputShape.from_preprocessing(shape)),
        "k_star": ensemble.k_star,
    }
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    weight_bytes = sum(tensor.nbytes for tensor in ensemble.state_dict().values())
    onnx_file.write_model(graph, path, weight_bytes > graphs.MAX_EMBEDDED_BYTES)


def _find_discrepancy(path: Path, trained: TrainedModel) -> str:
    reference = TorchEngine(trained.fit.model, torch.device("cpu"), "float32")
    try:
        is_equal = onnx_file.matches_reference(path, reference, trained.preprocessing.size)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return summarise_error(error)
    return "" if is_equal else "its output differs from PyTorch's"
