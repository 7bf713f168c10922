"""Writes ONNX files. A model over protobuf's size limit keeps its weights in NAME.onnx.data."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper

from coteach.files import write_atomically, write_file
from coteach.inference.engines import JOINED_OUTPUT, OUTLIER_PREFIX, OUTLIER_SCORE, OnnxEngine
from coteach.storage import schema

MIN_EXTERNAL_TENSOR_BYTES = 1024  # Shape inference needs the small constants inside the graph.


def write_model(model: onnx.ModelProto, path: Path, use_external_data: bool) -> None:
    if use_external_data:
        data_path = schema.get_external_data_path(path)
        with write_atomically(data_path) as temporary_path, temporary_path.open("wb") as file:
            for tensor in model.graph.initializer:
                if len(content := tensor.raw_data) >= MIN_EXTERNAL_TENSOR_BYTES:
                    external_data_helper.set_external_data(
                        tensor, data_path.name, file.tell(), len(content)
                    )
                    tensor.ClearField("raw_data")
                    file.write(content)
    write_file(path, model.SerializeToString())


def compute_probabilities(graph: Path | bytes, pixels: np.ndarray) -> np.ndarray:
    """All of `pixels` go through as one batch."""
    session = OnnxEngine(graph, 1).session
    return np.asarray(session.run(["probabilities"], {"pixels": pixels})[0])


def copy_external_data(model: onnx.ModelProto, source: Path, out: Path) -> None:
    """Gives `model`, which was read from `source`, a copy of any weights file beside `out`."""
    data_path = schema.get_external_data_path(out)
    entries = [e for tensor in model.graph.initializer for e in tensor.external_data]
    for entry in entries:
        if entry.key == "location":
            entry.value = data_path.name
    if entries:
        with write_atomically(data_path) as temporary_path:
            shutil.copyfile(schema.get_external_data_path(source), temporary_path)


def measure_exported_bytes(path: Path) -> int:
    """The size of a run's graph as `export` writes it by default."""
    model, data_path = (
        onnx.load(path, load_external_data=False),
        schema.get_external_data_path(path),
    )
    configure_outlier_output(model.graph, None)
    return int(model.ByteSize()) + (data_path.stat().st_size if data_path.exists() else 0)


def configure_outlier_output(graph: onnx.GraphProto, threshold: float | None) -> None:
    """Add the output `out_of_distribution`, or remove the outlier nodes if `threshold` is None."""
    unused = OUTLIER_PREFIX if threshold is None else JOINED_OUTPUT
    for index in reversed(range(len(graph.node))):
        if graph.node[index].output[0].startswith(unused):
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name.startswith(unused):
            del graph.initializer[index]
    if threshold is not None:
        make_node, name = onnx.helper.make_node, "out_of_distribution"
        graph.node.extend(
            [
                make_node("Constant", [], ["outliers/threshold"], value_float=threshold),
                make_node("Constant", [], ["outliers/axis"], value_ints=[1]),
                make_node("Squeeze", [OUTLIER_SCORE, "outliers/axis"], ["outliers/flat"]),
                make_node("Greater", ["outliers/flat", "outliers/threshold"], [name]),
            ]
        )
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, ["batch"])
        )
