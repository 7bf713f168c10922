"""A cascade as one ONNX graph. With a gate, it runs the large backbone in a branch."""

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser

from coteach.features.cascade.model import Cascade

_JOINED_GRAPH = """joined (uint8 pixels) => (float features) {
    small_pixels = Identity(pixels)
    large_pixels = Identity(pixels)
    features = Concat<axis = 1>(small_features, large_features)
}"""
# The gate reads the small backbone's features as the cache stores them, in float16.
_GATED_GRAPH = """cascade (uint8 pixels) => (float features) {
    small_pixels = Identity(pixels)
    large_pixels = Identity(pixels)
    rounded = Cast<to = 10>(small_features)
    stored = Cast<to = 1>(rounded)
    scores = Gemm(stored, gate_weights, gate_intercept)
    top_scores, top_classes = TopK(scores, two)
    first, second = Split<axis = 1, num_outputs = 2>(top_scores)
    margins = Sub(first, second)
    margin = Squeeze(margins)
    is_uncertain = Less(margin, min_margin)
    appended = If(is_uncertain)<
        then_branch = large () => (float[1, ?] large_features) {},
        else_branch = imputation () => (float[1, ?] imputed) {
            imputed = Gemm(stored, imputation_weights, imputation_intercept)
        }
    >
    features = Concat<axis = 1>(stored, appended)
}"""


def join_graphs(small_graph: bytes, large_graph: bytes, cascade: Cascade) -> bytes:
    """Return the cascade's graph. A gate requires a batch size of 1, as it branches per image."""
    model, large = onnx.load_from_string(small_graph), onnx.load_from_string(large_graph).graph
    graph, constants = model.graph, dict[str, np.ndarray]()
    pixels, features = (onnx.ValueInfoProto() for _ in range(2))
    pixels.CopyFrom(graph.input[0])
    features.CopyFrom(graph.output[0])
    large_width = large.output[0].type.tensor_type.shape.dim[1].dim_value
    features.type.tensor_type.shape.dim[1].dim_value += large_width
    for part, prefix in ((graph, "small_"), (large, "large_")):
        compose.add_prefix_graph(part, prefix, inplace=True)
    nodes = list(parser.parse_graph(_GATED_GRAPH if cascade.gate else _JOINED_GRAPH).node)
    parent = graph
    if (gate := cascade.gate) and cascade.imputation:
        parent = helper.get_node_attr_value(nodes[-2], "then_branch")
        constants = {"two": np.array([2]), "min_margin": np.array(gate.min_margin, np.float32)}
        for name, affine in (("gate", gate.classifier), ("imputation", cascade.imputation)):
            constants |= {f"{name}_weights": affine.weights, f"{name}_intercept": affine.intercept}
    parent.node.extend(large.node)
    parent.initializer.extend(large.initializer)
    nodes[2:2] = graph.node
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.append(pixels)
    graph.output.append(features)
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    return bytes(model.SerializeToString())
