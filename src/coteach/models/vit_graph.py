"""Writes a plain vision transformer's ONNX graph directly, which is many times faster than tracing.

The graph computes what `Backbone` or `ReadoutBackbone` does, with the input `pixels` and the output
`features`. Other architectures go through `graphs.trace_backbone`.
"""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from timm import layers
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from coteach.config.readouts import OUTPUT, TOKENS, get_trunk_depth
from coteach.models.lean_vit import ClassTokenBlock
from coteach.models.onnx_builder import GraphBuilder, Scaling
from coteach.models.readouts import get_centre_margin
from coteach.models.trunk import Backbone

# Exact types, because a subclass may override `forward`.
SUPPORTED_TYPES = frozenset(
    {VisionTransformer, Block, ClassTokenBlock, nn.Sequential, nn.Conv2d, nn.Linear, nn.GELU}
    | {nn.LayerNorm, nn.Identity, nn.Dropout, layers.DropPath, layers.PatchEmbed, layers.Mlp}
    | {layers.Attention, layers.AttentionPoolLatent, layers.LayerNorm, layers.LayerScale}
    | {layers.GELU, layers.GELUTanh}
)


def is_plain_vit(backbone: Backbone) -> bool:
    """Return whether `build_vit_graph` supports every layer of `backbone`."""
    vit: Any = backbone.body
    return (
        type(vit) is VisionTransformer
        and vit.global_pool in {"token", "avg", "map"}
        and not vit.patch_embed.dynamic_img_pad
        and all(
            type(module) in SUPPORTED_TYPES and getattr(module, "gate", None) is None
            for module in vit.modules()
        )
    )


@torch.no_grad()
def build_vit_graph(backbone: Backbone, scaling: Scaling | None = None) -> bytes:
    """Return the graph of an inference backbone, with int8 linear layers if `scaling` is given."""
    builder = _VitBuilder(backbone, scaling)
    vit: Any = backbone.body
    tokens, outputs = builder.add_embedding(), {}
    names = (*backbone.readouts, TOKENS) if backbone.token_width else backbone.readouts
    for depth, block in enumerate(vit.blocks, 1):
        layer: Any = block.block if isinstance(block, ClassTokenBlock) else block
        packed = builder.add_layers(tokens, layer.norm1, layer.attn.qkv)
        query, key, value = builder.add_packed_heads(
            packed, 3, layer.attn.num_heads, layer.attn.head_dim
        )
        if isinstance(block, ClassTokenBlock):
            class_query = builder.add_slice(query, 0, 1, axes=[2])
            token = builder.add_block(
                layer, builder.add_slice(tokens, 0, 1), class_query, key, value
            )
            outputs[OUTPUT] = builder.add_output(token)
            if names == (OUTPUT,):
                break
        tokens = builder.add_block(layer, tokens, query, key, value)
        if TOKENS in names and depth == get_trunk_depth(len(vit.blocks)):
            outputs[TOKENS] = builder.add_merged_tokens(tokens)
        if pooled_names := [name for name in names if name.startswith(f"{depth}:")]:
            patches = builder.add_patches(builder.add_norm(tokens, vit.embed_dim))
            outputs |= {name: builder.add_pooling(patches, name) for name in pooled_names}
    if OUTPUT not in outputs:
        outputs[OUTPUT] = builder.add_output(tokens)
    builder.add_node("Concat", *(outputs[name] for name in names), axis=1)
    builder.declare_output(backbone.width)
    return bytes(builder.model.SerializeToString())


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


class _VitBuilder(GraphBuilder):
    def __init__(self, backbone: Backbone, scaling: Scaling | None) -> None:
        super().__init__(scaling)
        self.backbone = backbone
        vit: Any = backbone.body
        self.side: int = vit.patch_embed.grid_size[0]
        self.prefix_count: int = vit.num_prefix_tokens

    def add_layers(self, values: str, *modules: Any) -> str:
        for module in modules:
            match module:
                case nn.Linear():
                    bias = None if module.bias is None else _to_array(module.bias)
                    values = self.add_linear(values, _to_array(module.weight), bias)
                case nn.LayerNorm():
                    affine = (_to_array(parameter) for parameter in module.parameters())
                    values = self.add_norm(
                        values, module.normalized_shape[0], *affine, epsilon=module.eps
                    )
                case layers.LayerScale():
                    values = self.add_node("Mul", values, _to_array(module.gamma))
                case layers.Mlp():
                    values = self.add_layers(
                        values, module.fc1, module.act, module.norm, module.fc2
                    )
                case nn.GELU() | layers.GELU():
                    approximation = getattr(module, "approximate", "none")
                    values = self.add_node("Gelu", values, approximate=approximation)
                case layers.GELUTanh():
                    values = self.add_node("Gelu", values, approximate="tanh")
                case _:
                    assert isinstance(module, nn.Identity), module
        return values

    def add_norm(self, values: str, width: int, *affine: np.ndarray, epsilon: float = 1e-5) -> str:
        affine = affine or (np.ones(width, np.float32),)
        return self.add_node("LayerNormalization", values, *affine, epsilon=epsilon)

    def add_embedding(self) -> str:
        vit: Any = self.backbone.body
        add, size = self.add_node, self.backbone.size
        pixels = self.add_input("pixels", TensorProto.UINT8, (size, size, 3))
        planes = add("Cast", add("Transpose", pixels, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
        mean, std = (_to_array(v)[:, None, None] for v in (self.backbone.mean, self.backbone.std))
        images, convolution = add("Div", add("Sub", planes, mean), std), vit.patch_embed.proj
        grid = add(
            "Conv", images, *map(_to_array, convolution.parameters()), strides=convolution.stride
        )
        patches = self.add_layers(self.add_flattened(grid), vit.patch_embed.norm)
        # For zero patches, `_pos_embed` returns the prefix tokens and the position embeddings.
        offsets = vit._pos_embed(torch.zeros_like(vit.patch_embed(torch.zeros(1, 3, size, size))))
        if self.prefix_count:
            patches = add("Pad", patches, np.array([0, self.prefix_count, 0, 0, 0, 0]))
        return self.add_layers(add("Add", patches, _to_array(offsets)), vit.norm_pre)

    def add_block(self, block: Any, tokens: str, query: str, key: str, value: str) -> str:
        """The part of `block` after its joint projection."""
        attention = block.attn
        query, key = (
            self.add_layers(query, attention.q_norm),
            self.add_layers(key, attention.k_norm),
        )
        mixed = self.add_attention(query, key, value, attention.head_dim)
        tokens = self.add_node(
            "Add", tokens, self.add_layers(mixed, attention.norm, attention.proj, block.ls1)
        )
        return self.add_node(
            "Add", tokens, self.add_layers(tokens, block.norm2, block.mlp, block.ls2)
        )

    def add_output(self, tokens: str) -> str:
        vit: Any = self.backbone.body
        tokens = self.add_layers(tokens, vit.norm)
        if vit.global_pool == "token":
            tokens = self.add_slice(tokens, 0, 1)
        elif not vit.pool_include_prefix:
            tokens = self.add_patches(tokens)
        if vit.global_pool == "map":
            tokens = self.add_attention_pool(tokens, vit.attn_pool)
        return self.add_layers(
            self.add_node("ReduceMean", tokens, np.array([1]), keepdims=0), vit.fc_norm
        )

    def add_attention_pool(self, tokens: str, pool: Any) -> str:
        query = pool.q_norm(pool.q(pool.latent).reshape(1, pool.num_heads, 1, pool.head_dim))
        packed = self.add_layers(tokens, pool.kv)
        key, value = self.add_packed_heads(packed, 2, pool.num_heads, pool.head_dim)
        mixed = self.add_attention(
            _to_array(query), self.add_layers(key, pool.k_norm), value, pool.head_dim
        )
        token = self.add_layers(mixed, pool.proj)
        return self.add_node("Add", token, self.add_layers(token, pool.norm, pool.mlp))

    def add_patches(self, tokens: str) -> str:
        return self.add_slice(tokens, self.prefix_count, self.prefix_count + self.side**2)

    def add_flattened(self, grid: str) -> str:
        """Map (B, width, rows, columns) to (B, tokens, width)."""
        return self.add_node("Transpose", self.add_reshape(grid, 0, 0, -1), perm=[0, 2, 1])

    def add_pooling(self, patches: str, name: str) -> str:
        if name.endswith("centre"):
            grid, margin = (
                self.add_reshape(patches, 0, self.side, self.side, -1),
                get_centre_margin(self.side),
            )
            centre = self.add_slice(grid, margin, self.side - margin, axes=[1, 2])
            return self.add_node("ReduceMean", centre, np.array([1, 2]), keepdims=0)
        operator = "ReduceMean" if name.endswith("mean") else "ReduceMax"
        return self.add_node(operator, patches, np.array([1]), keepdims=0)

    def add_merged_tokens(self, tokens: str) -> str:
        add, window = self.add_node, [min(2, self.side)] * 2
        planes = add("Transpose", self.add_patches(tokens), perm=[0, 2, 1])
        grid = self.add_reshape(planes, 0, 0, self.side, self.side)
        merged = add("AveragePool", grid, kernel_shape=window, strides=window, ceil_mode=1)
        prefix = self.add_slice(tokens, 0, self.prefix_count)
        return add("Flatten", add("Concat", prefix, self.add_flattened(merged), axis=1))
