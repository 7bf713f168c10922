"""SigLIP 2's text tower as an int8 ONNX graph, from token embeddings to a text's embedding.

Attention is bidirectional and the padding positions carry information about the text, so every
position is computed, except in the last block, where only the last position is read.
"""

from pathlib import Path

from onnx import TensorProto
from safetensors import safe_open

from coteach.models.onnx_builder import GraphBuilder

INPUT_NAME = "tokens"
LAYER_NORM_EPSILON = 1e-6


def build_text_graph(path: Path, head_count: int) -> bytes:
    """Return the graph of the OpenCLIP weights at `path`, from (B, length, width) to (B, width)."""
    builder = GraphBuilder("token")
    add = builder.add_node
    with safe_open(path, "numpy") as file:
        read_tensor, keys = file.get_tensor, file.keys()

        def add_linear(values: str, prefix: str) -> str:
            return builder.add_linear(
                values, read_tensor(f"{prefix}weight"), read_tensor(f"{prefix}bias")
            )

        def add_norm(values: str, prefix: str) -> str:
            weight, bias = read_tensor(f"{prefix}weight"), read_tensor(f"{prefix}bias")
            return add("LayerNormalization", values, weight, bias, epsilon=LAYER_NORM_EPSILON)

        positions = read_tensor("positional_embedding")
        length, width = positions.shape
        depth, head_width = sum(key.endswith(".ln_1.weight") for key in keys), width // head_count
        tokens = add(
            "Add", builder.add_input(INPUT_NAME, TensorProto.FLOAT, (length, width)), positions
        )
        for index in range(depth):
            block = f"transformer.resblocks.{index}."
            packed = add_linear(add_norm(tokens, f"{block}ln_1."), f"{block}attn.in_proj_")
            query, key, value = builder.add_packed_heads(packed, 3, head_count, head_width)
            if index == depth - 1:
                query = builder.add_slice(query, length - 1, length, axes=[2])
                tokens = builder.add_slice(tokens, length - 1, length)
            mixed = builder.add_attention(query, key, value, head_width)
            tokens = add("Add", tokens, add_linear(mixed, f"{block}attn.out_proj."))
            hidden = add_linear(add_norm(tokens, f"{block}ln_2."), f"{block}mlp.c_fc.")
            hidden = add("Gelu", hidden, approximate="tanh")
            tokens = add("Add", tokens, add_linear(hidden, f"{block}mlp.c_proj."))
        add("Flatten", add_linear(add_norm(tokens, "ln_final."), "text_projection."))
    builder.declare_output(width)
    return bytes(builder.model.SerializeToString())
