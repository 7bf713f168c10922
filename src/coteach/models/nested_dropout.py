"""Nested Dropout (Rippel et al., 2014), with the distribution of the paper's equation 1."""

import numpy as np
import torch
from torch import Tensor, nn


class NestedDropout(nn.Module):
    """A layer that keeps the first k channels and zeroes the rest, with no rescaling.

    In training mode, each call draws one k for the whole batch from p(k) ∝ exp(−k² / 2σ²), with
    torch's random generator. In evaluation mode, k is `k_star`.

    Args:
        channels: The size K of the input's dimension 1.
        sigma: The scale σ of the distribution of k. A smaller value keeps fewer channels.

    Attributes:
        k_star: The number of channels kept in evaluation mode. It is initially `channels`, can be
            assigned, and is stored in the state dict.
        probabilities: A NumPy array of p(k) for k = 1, …, `channels`.

    Raises:
        ValueError: If `channels` or `sigma` is not positive.
    """

    def __init__(self, channels: int, sigma: float) -> None:
        super().__init__()
        if channels < 1 or not sigma > 0:
            raise ValueError(f"channels and sigma must be positive, not {channels} and {sigma}")
        self.channels, self.sigma, self.k_star = channels, sigma, channels
        k = np.arange(1.0, channels + 1)
        weights = np.exp(-(k**2 - 1) / (2 * sigma**2))  # Relative to k = 1, so never all zero.
        self.probabilities = weights / weights.sum()
        self._cumulative = np.cumsum(self.probabilities)
        self._device_cumulative = torch.tensor(self._cumulative, dtype=torch.float32)

    def draw(self, uniform: float | None = None) -> int:
        """Sample k, the number of channels to keep.

        Args:
            uniform: A quantile in [0, 1]. By default it is drawn from torch's random generator.

        Returns:
            The k at that quantile, from 1 to `channels`.
        """
        uniform = float(torch.rand(())) if uniform is None else uniform
        return min(int(np.searchsorted(self._cumulative, uniform)) + 1, self.channels)

    def draw_on_device(self, uniform: Tensor) -> Tensor:
        """Return `draw(uniform)` as a tensor on the device of the scalar tensor `uniform`, with no
        host-device synchronisation."""
        if self._device_cumulative.device != uniform.device:
            self._device_cumulative = self._device_cumulative.to(uniform.device)
        return (torch.searchsorted(self._device_cumulative, uniform) + 1).clamp(max=self.channels)

    def forward(self, features: Tensor, k: int | Tensor | None = None) -> Tensor:
        """Zero all channels of `features` after the first k.

        Args:
            features: A tensor of shape (B, K) or (B, K, H, W).
            k: The number of channels to keep. By default it is sampled in training mode, and is
                `k_star` in evaluation mode.

        Returns:
            A new tensor with the shape and dtype of `features`.

        Raises:
            ValueError: If K differs from `channels`.
        """
        if features.shape[1] != self.channels:
            raise ValueError(f"expected {self.channels} channels, not {features.shape[1]}")
        if k is None:
            k = self.draw() if self.training else self.k_star
        return mask_channels(features, k)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.k_star)

    def set_extra_state(self, state: Tensor) -> None:
        self.k_star = int(state)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, sigma={self.sigma}, k_star={self.k_star}"


def mask_channels(features: Tensor, k: int | Tensor) -> Tensor:
    """Zero all but the first k channels. The shapes do not depend on k."""
    is_dropped = torch.arange(features.shape[1], device=features.device) >= k
    return features.masked_fill(is_dropped.view(-1, *[1] * (features.ndim - 2)), 0)
