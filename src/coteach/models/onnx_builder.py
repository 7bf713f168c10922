"""Writes the layers of a transformer as standard ONNX nodes, from NumPy arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

if TYPE_CHECKING:
    import torch

OPSET, IR_VERSION = 20, 10
MAX_WEIGHT = 64  # Larger int8 weights overflow on processors without VNNI.

# The granularity of the scale of an int8 layer's input. With one scale for the tensor, activation
# outliers, as in ViT-B, round the other tokens to zero.
Scaling = Literal["tensor", "token"]


def add_node(
    graph: onnx.GraphProto,
    operator: str,
    *inputs: "str | np.ndarray | torch.Tensor",
    prefix: str = "heads/",
    **attributes: Any,
) -> str:
    """Append a node and return the name of its output. Array inputs become initialisers."""
    output = f"{prefix}{len(graph.node)}"
    names = [value if isinstance(value, str) else f"{output}/{n}" for n, value in enumerate(inputs)]
    for name, value in zip(names, inputs, strict=True):
        if not isinstance(value, str):
            array = value if isinstance(value, np.ndarray) else value.detach().numpy()
            graph.initializer.append(numpy_helper.from_array(array, name))
    graph.node.append(helper.make_node(operator, names, [output], **attributes))
    return output


class GraphBuilder:
    """Each `add_` method appends nodes to `model`, and returns the name of the result.

    Linear layers are float32 if `scaling` is None, and otherwise int8.
    """

    def __init__(self, scaling: Scaling | None = None, prefix: str = "body/") -> None:
        self.scaling, self.prefix = scaling, prefix
        self.model = onnx.ModelProto(
            ir_version=IR_VERSION,
            opset_import=[helper.make_opsetid("", OPSET)],
            graph=onnx.GraphProto(name="main_graph"),
        )

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        return add_node(self.model.graph, operator, *inputs, prefix=self.prefix, **attributes)

    def add_input(self, name: str, element_type: int, shape: Sequence[int]) -> str:
        """`shape` excludes the batch axis."""
        value = helper.make_tensor_value_info(name, element_type, ["batch", *shape])
        self.model.graph.input.append(value)
        return name

    def declare_output(self, width: int) -> None:
        """Make the last node's result the output `features`."""
        self.model.graph.node[-1].output[0] = "features"
        value = helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", width])
        self.model.graph.output.append(value)

    def add_reshape(self, values: str, *shape: int) -> str:
        """A dimension of 0 keeps the input's."""
        return self.add_node("Reshape", values, np.array(shape, np.int64))

    def add_slice(self, values: str, start: int, end: int, axes: Sequence[int] = (1,)) -> str:
        starts, ends = np.full(len(axes), start), np.full(len(axes), end)
        return self.add_node("Slice", values, starts, ends, np.array(axes))

    def add_product(self, values: str, matrix: np.ndarray) -> str:
        """Multiply by the (inputs, outputs) `matrix`. The int8 nodes are those of ONNX Runtime's
        `quantize_dynamic`, which it fuses."""
        add = self.add_node
        if self.scaling is None:
            return add("MatMul", values, matrix)
        scales = np.abs(matrix).max(0) / MAX_WEIGHT
        scales[scales < np.finfo(np.float32).tiny] = 1
        if self.scaling == "token":
            maxima = add("ReduceMax", add("Abs", values), np.array([-1]))
            maxima = add("Max", maxima, np.array(1e-12, np.float32))
            values = add("Div", values, maxima)
        values = add("DynamicQuantizeLinear", values)
        scale, zero = f"{values}/scale", f"{values}/zero"
        self.model.graph.node[-1].output.extend([scale, zero])
        integers, zeros = (matrix / scales).round().astype(np.int8), np.zeros_like(scales, np.int8)
        product = add("MatMulInteger", values, integers, zero, zeros)
        product = add("Mul", add("Cast", product, to=TensorProto.FLOAT), add("Mul", scale, scales))
        return add("Mul", product, maxima) if self.scaling == "token" else product

    def add_linear(self, values: str, weight: np.ndarray, bias: np.ndarray | None) -> str:
        """`weight` is (outputs, inputs), as torch stores it."""
        product = self.add_product(values, weight.T)
        return product if bias is None else self.add_node("Add", product, bias)

    def add_heads(self, values: str, head_count: int, head_width: int) -> str:
        """Split (B, tokens, width) into (B, heads, tokens, head width)."""
        heads = self.add_reshape(values, 0, 0, head_count, head_width)
        return self.add_node("Transpose", heads, perm=[0, 2, 1, 3])

    def add_packed_heads(
        self, packed: str, part_count: int, head_count: int, head_width: int
    ) -> list[str]:
        """Split the output of a joint projection into the heads of each of its parts."""
        heads = self.add_heads(packed, part_count * head_count, head_width)
        first = self.add_node("Split", heads, axis=1, num_outputs=part_count)
        outputs = self.model.graph.node[-1].output
        outputs.extend(f"{first}/part{index}" for index in range(1, part_count))
        return list(outputs)

    def add_attention(self, query: str | np.ndarray, key: str, value: str, head_width: int) -> str:
        """Map the (B, heads, tokens, head width) inputs to (B, queries, width)."""
        add = self.add_node
        scores = add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2]))
        scores = add("Mul", scores, np.array(head_width**-0.5, np.float32))
        mixed = add("MatMul", add("Softmax", scores, axis=-1), value)
        return self.add_reshape(add("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1)
