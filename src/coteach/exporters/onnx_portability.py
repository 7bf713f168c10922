"""Rewrites an ONNX model so that more runtimes load it. Its outputs do not change."""

from collections.abc import Iterator

import onnx
from onnx import helper, parser, version_converter

MIN_OPSET = 13  # the first with per-channel quantisation

# `Gelu` needs opset 20. ONNX Runtime fuses these forms into that operator again.
_GELU_GRAPHS = {
    b"none": """gelu (x) => (y) {
        root = Constant<value = float {1.4142135}>()
        one = Constant<value = float {1}>()
        half = Constant<value = float {0.5}>()
        scaled = Div(x, root)
        curve = Erf(scaled)
        doubled = Add(curve, one)
        product = Mul(x, doubled)
        y = Mul(product, half)
    }""",
    b"tanh": """gelu (x) => (y) {
        three = Constant<value = float {3}>()
        cubic = Constant<value = float {0.044715}>()
        slope = Constant<value = float {0.7978846}>()
        one = Constant<value = float {1}>()
        half = Constant<value = float {0.5}>()
        cube = Pow(x, three)
        term = Mul(cube, cubic)
        total = Add(x, term)
        scaled = Mul(total, slope)
        curve = Tanh(scaled)
        doubled = Add(curve, one)
        halved = Mul(x, half)
        y = Mul(halved, doubled)
    }""",
}
# Runs of format 2 have a condition of rank 2, which OpenVINO refuses.
_SCALAR_GRAPH = "scalar (x) => (y) { y = Squeeze(x) }"


def make_portable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` at the lowest opset and IR version that have its operators."""
    for graph in list(_walk_graphs(model.graph)):
        _rewrite_nodes(graph)
    (opset,) = (entry for entry in model.opset_import if not entry.domain)
    imports, version = [helper.make_opsetid("", opset.version)], opset.version
    model.ClearField("opset_import")  # Optimisers declare domains that no node uses.
    model.opset_import.extend(imports)
    for candidate in range(MIN_OPSET, version):
        try:
            converted = version_converter.convert_version(model, candidate)
        except (RuntimeError, version_converter.ConvertError):  # An operator is newer.
            continue
        model = converted
        break
    for graph in _walk_graphs(model.graph):
        graph.ClearField("value_info")
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return model


def _walk_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield each subgraph before its parent, whose rewriting copies it."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _walk_graphs(attribute.g)
    yield graph


def _rewrite_nodes(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Gelu":
            approximation = node.attribute[0].s if node.attribute else b"none"
            nodes = _instantiate_graph(_GELU_GRAPHS[approximation], node.input[0], node.output[0])
            del graph.node[index]
        elif node.op_type == "If":
            nodes = _instantiate_graph(_SCALAR_GRAPH, node.input[0], f"{node.output[0]}/condition")
            node.input[0] = nodes[-1].output[0]
        else:
            continue
        for new_node in reversed(nodes):
            graph.node.insert(index, new_node)


def _instantiate_graph(text: str, input_name: str, output_name: str) -> list[onnx.NodeProto]:
    nodes, outer_names = list(parser.parse_graph(text).node), {"x": input_name, "y": output_name}
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [outer_names.get(name, f"{output_name}/{name}") for name in names]
    return nodes
