"""Dynamic int8 quantisation of a backbone's graph.

ONNX Runtime's `quantize_dynamic` holds several copies of the weights at once, over 2 GB for a
ViT-B, and cannot scale by token.
"""

from collections.abc import Container

import numpy as np
import onnx
from onnx import numpy_helper

from coteach.inference.engines import OnnxEngine
from coteach.models.onnx_builder import GraphBuilder

# The limit on the probe images' median feature error, relative to the features' deviation. Rounding
# changes which tokens of a ViT-B are activation outliers, so one image's error varies by processor.
MAX_RELATIVE_ERROR = 0.3


def try_quantise_graph(
    model: onnx.ModelProto, probes: np.ndarray, expected: np.ndarray
) -> bytes | None:
    """Return the int8 graph, or None if its leading features for `probes` differ from `expected`
    by more than `MAX_RELATIVE_ERROR`."""
    tolerance = MAX_RELATIVE_ERROR * np.sqrt(expected.var(0).sum())

    def try_candidate(per_token: bool) -> bytes | None:
        if not (candidate := quantise_graph(model, per_token)):
            return None
        engine = OnnxEngine(candidate, image_count=1)
        actual = np.concatenate([engine(probe[None]) for probe in probes])
        errors = np.linalg.norm(actual[:, : expected.shape[1]] - expected, axis=1)
        return candidate if np.median(errors) < tolerance else None

    return try_candidate(per_token=False) or try_candidate(per_token=True)


def quantise_graph(model: onnx.ModelProto, per_token: bool = False) -> bytes | None:
    """Return the graph with int8 linear layers, or None if it has no linear layer.

    A layer's input has one scale, so activation outliers, as in ViT-B, round the other tokens to
    zero. `per_token` prevents that by dividing each token by its maximum absolute value.
    """
    weights = {tensor.name: tensor for tensor in model.graph.initializer if len(tensor.dims) == 2}
    if not any(_is_linear_layer(node, weights) for node in model.graph.node):
        return None
    builder = GraphBuilder("token" if per_token else "tensor", prefix="int8/")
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
