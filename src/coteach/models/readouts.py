"""A vision transformer's tokens at several depths, pooled into one feature vector."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, layer_norm

from coteach.config.readouts import OUTPUT, TOKENS, get_trunk_depth, list_readouts
from coteach.models.lean_vit import ClassTokenBlock
from coteach.models.trunk import Backbone


class ReadoutBackbone(Backbone):
    """Concatenates `readouts`, and skips the blocks after the deepest of them."""

    def __init__(self, backbone: Backbone, readouts: Sequence[str] | None) -> None:
        """`backbone` must end in a `ClassTokenBlock`. None gives every readout, then `TOKENS`."""
        body: Any = backbone.body
        readouts = tuple(readouts or (*list_readouts(len(body.blocks)), TOKENS))
        super().__init__(body, backbone.size, 0, (), ())
        self.readouts = tuple(name for name in readouts if name != TOKENS)
        self.output_names = readouts
        if TOKENS in readouts:
            token_count = body.num_prefix_tokens + math.ceil(body.patch_embed.grid_size[0] / 2) ** 2
            self.token_width = token_count * backbone.width
        self.width = backbone.width * len(self.readouts) + self.token_width
        # A copy: the exporter does not fold the transpose of a shared weight, which prevents int8.
        self.last_block = copy.deepcopy(body.blocks[-1].block)
        self.mean, self.std = backbone.mean, backbone.std

    def run_body(self, images: Tensor) -> Tensor:
        vit: Any = self.body
        tokens, outputs = vit.norm_pre(vit._pos_embed(vit.patch_embed(images))), {}
        side = vit.patch_embed.grid_size[0]
        for depth, block in enumerate(vit.blocks, 1):
            if isinstance(block, ClassTokenBlock):
                if OUTPUT in self.readouts:
                    outputs[OUTPUT] = vit.forward_head(vit.norm(block(tokens)))
                block = self.last_block
            if len(outputs) == len(self.output_names):
                break
            tokens = block(tokens)
            if self.token_width and depth == get_trunk_depth(len(vit.blocks)):
                outputs[TOKENS] = _merge_patches(tokens, vit.num_prefix_tokens, side)
            if names := [name for name in self.readouts if name.startswith(f"{depth}:")]:
                patches = layer_norm(tokens, tokens.shape[-1:])[:, vit.num_prefix_tokens :]
                outputs |= {name: _pool_patches(patches, side, name) for name in names}
        return torch.cat([outputs[name] for name in self.output_names], 1)


def get_centre_margin(side: int) -> int:
    """The patches on each side of the region that the subject of a centred crop occupies."""
    return 2 * side // 7


def _pool_patches(patches: Tensor, side: int, name: str) -> Tensor:
    if name.endswith("centre"):
        margin = get_centre_margin(side)
        grid = patches.unflatten(1, (side, side))
        return grid[:, margin : side - margin, margin : side - margin].mean((1, 2))
    return patches.mean(1) if name.endswith("mean") else patches.amax(1)


def _merge_patches(tokens: Tensor, prefix_count: int, side: int) -> Tensor:
    """Average-pool 2 × 2 patches, which divides the cost of storage and training by four."""
    grid = tokens[:, prefix_count:].mT.unflatten(2, (side, side))
    merged = avg_pool2d(grid, min(2, side), ceil_mode=True).flatten(2).mT
    return torch.cat([tokens[:, :prefix_count], merged], 1).flatten(1)
