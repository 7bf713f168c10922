"""Trainable copies of a vision transformer's upper blocks, on the tokens of its frozen trunk."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coteach.config.readouts import get_trunk_depth
from coteach.models.lean_vit import ClassTokenBlock
from coteach.models.trunk import Backbone

ADAPTED_BLOCK_COUNT = 2


class UpperBlocks(nn.Module):
    """Maps flattened tokens, (B, tokens × width), to the standardised class token, (B, width)."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        vit: Any = backbone.body
        upper_blocks = list(vit.blocks)[get_trunk_depth(len(vit.blocks)) :][:ADAPTED_BLOCK_COUNT]
        *blocks, last = copy.deepcopy(upper_blocks)
        last = last if isinstance(last, ClassTokenBlock) else ClassTokenBlock(last)
        self.blocks, self.width = nn.Sequential(*blocks, last), int(vit.embed_dim)
        self.norm = nn.BatchNorm1d(self.width, affine=False)

    def forward(self, tokens: Tensor) -> Tensor:
        features: Tensor = self.norm(self.blocks(tokens.unflatten(1, (-1, self.width)))[:, 0])
        return features


class AdaptedFeatures(nn.Module):
    """Replaces the tokens at the end of a backbone's output by the mean of two `UpperBlocks`
    copies' features. The copies start from the same weights, so their channels correspond."""

    def __init__(self, backbone: Backbone, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        copies = [UpperBlocks(backbone) for _ in range(2)]
        self.copies = nn.ModuleList(copies)
        self.copies.load_state_dict({name: torch.tensor(v) for name, v in weights.items()})
        self.frozen_width = backbone.frozen_width
        self.width = self.frozen_width + copies[0].width
        self.eval()

    def forward(self, features: Tensor) -> Tensor:
        frozen, tokens = features[:, : self.frozen_width], features[:, self.frozen_width :]
        first, second = (blocks(tokens) for blocks in self.copies)
        return torch.cat([frozen, (first + second) / 2], 1)


class AdaptedBackbone(nn.Module):
    def __init__(self, backbone: Backbone, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.frozen, self.adapted = backbone, AdaptedFeatures(backbone, weights)
        self.width = self.adapted.width

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.adapted(self.frozen(pixels))
        return features
