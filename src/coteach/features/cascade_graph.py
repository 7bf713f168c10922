"""A cascade as one ONNX graph, which runs the large backbone in a branch."""

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser

from coteach.auditing.cascade import Cascade

# The gate reads the small backbone's features as the cache stores them, in float16.
_GRAPH = """cascade (uint8 pixels) => (float features) {
    small_pixels = Identity(pixels)
    large_pixels = Identity(pixels)
    rounded = Cast<to = 10>(small_features)
    stored = Cast<to = 1>(rounded)
    scores = Gemm(stored, gate_weights, gate_intercept)
    top_scores, top_classes = TopK(scores, two)
    first, second = Split<axis = 1, num_outputs = 2>(top_scores)
    margin = Sub(first, second)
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
    """Return the cascade's graph. It requires a batch size of 1, because it branches per image."""
    model, large = onnx.load_from_string(small_graph), onnx.load_from_string(large_graph).graph
    graph = model.graph
    pixels, features = (onnx.ValueInfoProto() for _ in range(2))
    pixels.CopyFrom(graph.input[0])
    features.CopyFrom(graph.output[0])
    features.type.tensor_type.shape.dim[1].dim_value += len(cascade.imputation.intercept)
    for part, prefix in ((graph, "small_"), (large, "large_")):
        compose.add_prefix_graph(part, prefix, inplace=True)
    nodes = list(parser.parse_graph(_GRAPH).node)
    branch = helper.get_node_attr_value(nodes[-2], "then_branch")
    branch.node.extend(large.node)
    branch.initializer.extend(large.initializer)
    nodes[2:2] = graph.node
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.append(pixels)
    graph.output.append(features)
    constants: dict[str, np.ndarray] = {
        "two": np.array([2]),
        "min_margin": np.array(cascade.gate.min_margin, np.float32),
    }
    for name, affine in (("gate", cascade.gate.classifier), ("imputation", cascade.imputation)):
        constants |= {f"{name}_weights": affine.weights, f"{name}_intercept": affine.intercept}
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    return bytes(model.SerializeToString())
