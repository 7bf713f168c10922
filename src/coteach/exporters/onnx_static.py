"""ONNX Runtime's own tools, for a fine-tuned model: constant folding and static quantisation."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from coteach.inference.engines import OUTLIER_PREFIX

CALIBRATION_BATCH_SIZE = 16


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Also merges batch norm into the convolutions. The basic level keeps standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory(prefix="coteach-") as directory:
        options.optimized_model_filepath = path = str(Path(directory, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(path)


def quantise_statically(model: onnx.ModelProto, pixels: np.ndarray) -> onnx.ModelProto:
    """Returns `model` with int8 convolutions and products, calibrated on `pixels`."""
    from onnxruntime import quantization

    from coteach.models.graphs import suppress_library_messages

    starts = range(0, len(pixels), CALIBRATION_BATCH_SIZE)
    batches = ({"pixels": pixels[start : start + CALIBRATION_BATCH_SIZE]} for start in starts)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    kept = ("heads/", OUTLIER_PREFIX)  # They are small, and sensitive.
    with tempfile.TemporaryDirectory(prefix="coteach-") as directory, suppress_library_messages():
        quantization.quantize_static(
            model,
            path := Path(directory, "int8.onnx"),
            Reader(),
            op_types_to_quantize=["Conv", "MatMul", "Gemm", "Add", "Relu", "Clip"],
            nodes_to_exclude=[n.name for n in model.graph.node if n.output[0].startswith(kept)],
            per_channel=True,
            reduce_range=True,  # Full-range weights overflow on processors without VNNI.
        )
        return onnx.load(path)
