"""Writes ONNX files. A model over protobuf's size limit keeps its weights in NAME.onnx.data."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper

from coteach.data.probes import load_probe_images
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_atomically, write_file
from coteach.inference.engines import (
    JOINED_OUTPUT,
    OUTLIER_PREFIX,
    OUTLIER_SCORE,
    Engine,
    OnnxEngine,
)
from coteach.storage import schema

MIN_EXTERNAL_TENSOR_BYTES = 1024  # Shape inference needs the small constants inside the graph.
TOLERANCE = 1e-3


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


def matches_reference(path: Path, reference: Engine, image_size: int) -> bool:
    """Return whether the file's batched output matches `reference`'s single-image outputs."""
    pixels = load_probe_images(image_size)
    expected = np.concatenate([reference(image[None]) for image in pixels])
    actual = OnnxEngine(path, len(pixels)).session.run(["probabilities"], {"pixels": pixels})[0]
    return np.allclose(actual, expected[:, : actual.shape[1]], atol=TOLERANCE)


def export_model(
    source: Path,
    out: Path,
    reference: Engine,
    image_size: int,
    outlier_threshold: float | None = None,
) -> None:
    """Copy a run's model to `out`, which is replaced only by a copy that passes the check. With
    `outlier_threshold` it gains the output `out_of_distribution`."""
    if out.is_dir() or out.suffix != ".onnx":
        raise CoteachError(
            f"{format_parameter('out')} must name a file that ends in .onnx, not {out}"
        )
    with write_atomically(out) as temporary_path:
        if (source_data := schema.get_external_data_path(source)).exists():
            model, data_path = (
                onnx.load(source, load_external_data=False),
                schema.get_external_data_path(out),
            )
            for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
                if entry.key == "location":
                    entry.value = data_path.name
            temporary_path.write_bytes(model.SerializeToString())
            with write_atomically(data_path) as temporary_data_path:
                shutil.copyfile(source_data, temporary_data_path)
        else:
            _configure_outlier_output((model := onnx.load(source)).graph, outlier_threshold)
            temporary_path.write_bytes(model.SerializeToString())
        if not matches_reference(temporary_path, reference, image_size):
            raise CoteachError(
                f"the exported model does not agree with predict; {out} is unchanged"
            )


def _configure_outlier_output(graph: onnx.GraphProto, threshold: float | None) -> None:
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
