"""The module around every backbone. It needs no timm, which is slow to import."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from coteach.config.readouts import OUTPUT


class Backbone(nn.Module):
    """(B, size, size, 3) bytes to (B, width) features."""

    mean: Tensor
    std: Tensor
    _body_dtype: torch.dtype | None = None
    readouts: tuple[str, ...] = (OUTPUT,)
    token_width = 0  # of the tokens that follow the readouts, within `width`
    ends_in_dropout = False  # VGG: a regulariser follows it, as well as the head's hidden layer

    def __init__(
        self, body: nn.Module, size: int, width: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.body, self.size, self.width = body, size, width
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    @property
    def frozen_width(self) -> int:
        """Of the readouts, without any tokens."""
        return self.width - self.token_width

    def forward(self, pixels: Tensor) -> Tensor:
        # In PyTorch the permuted view stays in channels-last order. ONNX Runtime broadcasts
        # slowly over a last axis of three, so the normalisation follows the permutation.
        planes = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)
        images = (planes - self.mean[:, None, None]) / self.std[:, None, None]
        if self._body_dtype is None:
            return self.run_body(images)
        return self.run_body(images.to(self._body_dtype)).float()

    def run_body(self, images: Tensor) -> Tensor:
        return cast(Tensor, self.body(images))

    def cast_body(self, dtype: torch.dtype) -> None:
        """For inference. The normalisation and the output stay in float32."""
        for module in self.children():
            module.to(dtype)
        self._body_dtype = dtype
