"""Dynamic int8 quantisation of a backbone's graph.

ONNX Runtime's `quantize_dynamic` holds several copies of the weights at once, over 2 GB for a
ViT-B, and cannot scale by token.
"""

from collections.abc import Callable, Container

import numpy as np
import onnx
from onnx import numpy_helper

from coteach.config.settings import DINOV2_BASE, DINOV2_SMALL, SIGLIP2_BASE
from coteach.inference.engines import OnnxEngine
from coteach.models.onnx_builder import GraphBuilder, Scaling

# The limit on the probe images' median feature error, relative to the features' deviation. Rounding
# changes which tokens of a ViT-B are activation outliers, so one image's error varies by processor.
MAX_RELATIVE_ERROR = 0.3

# With these scalings the pinned weights meet that limit, as measured at four of `VERIFIED_SIZES`,
# including both ends. The probe images would take longer than the rest of a conversion.
VERIFIED_SCALINGS: dict[str, Scaling] = {
    DINOV2_SMALL: "tensor",
    DINOV2_BASE: "token",
    SIGLIP2_BASE: "token",
}
VERIFIED_SIZES = range(112, 225)


def get_verified_scaling(name: str, size: int) -> Scaling | None:
    return VERIFIED_SCALINGS.get(name) if size in VERIFIED_SIZES else None


def select_int8_graph(
    build_graph: Callable[[Scaling], bytes | None], probes: np.ndarray, expected: np.ndarray
) -> bytes | None:
    """Return the fastest int8 graph whose leading features for `probes` are within
    `MAX_RELATIVE_ERROR` of `expected`, or None if there is none."""
    tolerance = MAX_RELATIVE_ERROR * np.sqrt(expected.var(0).sum())

    def try_candidate(scaling: Scaling) -> bytes | None:
        if not (candidate := build_graph(scaling)):
            return None
        engine = OnnxEngine(candidate, image_count=1)
        actual = np.concatenate([engine(probe[None]) for probe in probes])
        errors = np.linalg.norm(actual[:, : expected.shape[1]] - expected, axis=1)
        return candidate if np.median(errors) < tolerance else None

    return try_candidate("tensor") or try_candidate("token")


def quantise_graph(model: onnx.ModelProto, scaling: Scaling) -> bytes | None:
    """Return a traced graph with int8 linear layers, or None if it has no linear layer."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer if len(tensor.dims) == 2}
    if not any(_is_linear_layer(node, weights) for node in model.graph.node):
        return None
    builder = GraphBuilder(scaling, prefix="int8/")
    quantised = builder.model = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.GraphProto(
            name=model.graph.name, input=model.graph.input, output=model.graph.output
        ),
    )
    result = quantised.graph
    for node in model.graph.node:
        if _is_linear_layer(node, weights):
            builder.add_product(node.input[0], numpy_helper.to_array(weights[node.input[1]]))
            result.node[-1].output[0] = node.output[0]
        else:
            result.node.append(node)
    used = {name for node in result.node for name in node.input}
    result.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in used)
    return bytes(quantised.SerializeToString())


def _is_linear_layer(node: onnx.NodeProto, weights: Container[str]) -> bool:
    return node.op_type == "MatMul" and node.input[1] in weights
