"""The wrapper module of every backbone. It does not import timm, which is slow to import."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from coteach.config.readouts import OUTPUT


class Backbone(nn.Module):
    """Maps uint8 pixels of shape (B, size, size, 3) to features of shape (B, width)."""

    mean: Tensor
    std: Tensor
    _body_dtype: torch.dtype | None = None
    readouts: tuple[str, ...] = (OUTPUT,)
    token_width = 0  # The last `token_width` of the `width` outputs are tokens.
    ends_in_dropout = False  # If True (VGG), a second regulariser precedes the hidden layer.

    def __init__(
        self, body: nn.Module, size: int, width: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.body, self.size, self.width = body, size, width
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    @property
    def frozen_width(self) -> int:
        """The total width of the readouts, excluding the tokens."""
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
        """Cast the body to `dtype` for inference. The normalisation and output stay in float32."""
        for module in self.children():
            module.to(dtype)
        self._body_dtype = dtype
