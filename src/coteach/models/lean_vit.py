"""Removes the computation that a vision transformer's class token does not depend on."""

from typing import Any

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class ClassTokenBlock(nn.Module):
    """Runs the last block with all tokens' keys and values, and only the class token's query."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        packed = attention.qkv(block.norm1(tokens))
        packed = packed.reshape(-1, tokens.shape[1], 3, attention.num_heads, attention.head_dim)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()  # each (B, heads, tokens, d)
        query, key = attention.q_norm(query[:, :, :1]), attention.k_norm(key)
        mixed = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        token = tokens[:, :1] + block.ls1(attention.proj(attention.norm(mixed)))
        result: Tensor = token + block.ls2(block.mlp(block.norm2(token)))
        return result


@torch.no_grad()
def optimise_vit(model: nn.Module) -> bool:
    """Fold the layer scales into their linear layers and wrap the last block, in place and with
    the same output. Return False, with `model` unchanged, unless it is a plain ViT."""
    if type(model) is not VisionTransformer or model.global_pool != "token":
        return False
    if not all(
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.mlp) is Mlp
        and getattr(block.attn, "gate", None) is None
        for block in model.blocks
    ):
        return False
    blocks: Any = model.blocks
    for block in blocks:
        for name, linear in (("ls1", block.attn.proj), ("ls2", block.mlp.fc2)):
            if isinstance(scale := getattr(block, name), LayerScale) and linear.bias is not None:
                linear.weight *= scale.gamma[:, None]
                linear.bias *= scale.gamma
                setattr(block, name, nn.Identity())
    blocks[-1] = ClassTokenBlock(blocks[-1])
    return True
