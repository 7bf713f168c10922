"""Prunes a backbone's graph to a subset of its readouts, or appends its adapted blocks."""

from collections.abc import Sequence

import onnx


def prune_graph(graph: bytes, indices: Sequence[int], width: int) -> bytes:
    """Keep the readouts at `indices`, of total width `width`, and the nodes that they depend on.
    The output of `graph` must be the concatenation of its readouts."""
    model = onnx.load_from_string(graph)
    nodes, initializers = list(model.graph.node), list(model.graph.initializer)
    (concatenation,) = (node for node in nodes if "features" in node.output)
    concatenation.input[:] = [concatenation.input[index] for index in indices]
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = width
    needed, kept = {"features"}, []
    for node in reversed(nodes):  # Nodes are in topological order.
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    for field in ("node", "initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(reversed(kept))
    model.graph.initializer.extend(tensor for tensor in initializers if tensor.name in needed)
    return bytes(model.SerializeToString())


def append_graph(graph: bytes, following: bytes) -> bytes:
    """Connect the output of `graph` to the input of `following`, whose output replaces it."""
    model, appended = onnx.load_from_string(graph), onnx.load_from_string(following).graph
    onnx.compose.add_prefix_graph(appended, "adapter/", rename_outputs=False, inplace=True)
    model.graph.node[-1].output[0] = appended.input[0].name
    model.graph.node.extend(appended.node)
    model.graph.initializer.extend(appended.initializer)
    model.graph.output[0].CopyFrom(appended.output[0])
    return bytes(model.SerializeToString())
