"""Shrinks a backbone's input inside its graph, so that two backbones can share one input.

The filter is a matrix product, which every runtime computes alike.
"""

import numpy as np
from PIL import Image

_GRAPH = """resizing (uint8 pixels) => (uint8 resized) {
    resizing_floats = Cast<to = 1>(pixels)
    resizing_planes = Transpose<perm = [0, 3, 1, 2]>(resizing_floats)
    resizing_narrow = MatMul(resizing_planes, resizing_filter)
    resizing_turned = Transpose<perm = [0, 1, 3, 2]>(resizing_narrow)
    resizing_small = MatMul(resizing_turned, resizing_filter)
    resizing_rounded = Round(resizing_small)
    resizing_clipped = Clip(resizing_rounded, resizing_black, resizing_white)
    resizing_bytes = Cast<to = 2>(resizing_clipped)
    resized = Transpose<perm = [0, 3, 2, 1]>(resizing_bytes)
}"""


def build_filter(input_size: int, output_size: int) -> np.ndarray:
    """Return Pillow's bicubic filter, of the shape (input_size, output_size)."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return np.array(identity.resize((output_size, input_size), Image.Resampling.BICUBIC))


def prepend_resizing(graph: bytes, input_size: int) -> bytes:
    """Return `graph` with an input of `input_size` pixels."""
    import onnx

    model = onnx.load_from_string(graph)
    height, width = model.graph.input[0].type.tensor_type.shape.dim[1:3]
    matrix = build_filter(input_size, height.dim_value)
    height.dim_value = width.dim_value = input_size
    nodes = list(model.graph.node)
    for node in nodes:
        node.input[:] = ["resized" if name == "pixels" else name for name in node.input]
    model.graph.ClearField("node")
    model.graph.node.extend([*onnx.parser.parse_graph(_GRAPH).node, *nodes])
    for name, value in {"filter": matrix, "black": 0, "white": 255}.items():
        array = np.asarray(value, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"resizing_{name}"))
    return bytes(model.SerializeToString())
