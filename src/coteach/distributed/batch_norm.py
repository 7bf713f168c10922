"""Batch norm over the global batch."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronise_batch_norm(network: nn.Module, device: torch.device) -> None:
    """Converts the layers of `network` in place. torch's SyncBatchNorm runs on GPUs only."""
    if device.type == "cuda":
        from timm.layers import convert_sync_batchnorm  # torch's drops timm's fused activations.

        convert_sync_batchnorm(network)
        return
    for layer in find_batch_norms(network):
        layer.forward = functools.partial(_normalise_globally, layer)


def find_batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


def _normalise_globally(layer: Any, inputs: Tensor) -> Any:
    if not layer.training:
        return type(layer).forward(layer, inputs)
    values = inputs.float().movedim(1, -1)  # (…, channels)
    rows = values.flatten(0, -2)
    count = torch.full_like(rows[0], len(rows))
    total, count = _SumOverRanks.apply(torch.stack([rows.sum(0), count]))
    mean = total / count
    variance = _SumOverRanks.apply((rows - mean).square().sum(0)) / count
    with torch.no_grad():
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1).clamp(min=1), layer.momentum)
        layer.num_batches_tracked += 1
    result = (values - mean) * (variance + layer.eps).rsqrt()
    if layer.affine:
        result = result * layer.weight + layer.bias
    result = result.movedim(-1, 1).to(inputs.dtype)
    return layer.act(layer.drop(result)) if hasattr(layer, "act") else result
