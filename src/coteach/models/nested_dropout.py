"""Nested Dropout (Rippel et al., 2014), with the distribution of the paper's equation 1."""

import numpy as np
import torch
from torch import Tensor, nn


class NestedDropout(nn.Module):
    """Keep the first k of `channels` and zero the rest, with no rescaling.

    In training, each call draws one k from p(k) ∝ exp(−k² / 2σ²). In evaluation it keeps the
    first `k_star`, which starts as all of them and is saved with the module. Input is (B, K) or
    (B, K, H, W).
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
        """The k at quantile `uniform`, which by default comes from torch's generator."""
        uniform = float(torch.rand(())) if uniform is None else uniform
        return min(int(np.searchsorted(self._cumulative, uniform)) + 1, self.channels)

    def draw_on_device(self, uniform: Tensor) -> Tensor:
        """As `draw`, with no host-device synchronisation."""
        if self._device_cumulative.device != uniform.device:
            self._device_cumulative = self._device_cumulative.to(uniform.device)
        return (torch.searchsorted(self._device_cumulative, uniform) + 1).clamp(max=self.channels)

    def forward(self, features: Tensor, k: int | Tensor | None = None) -> Tensor:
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
