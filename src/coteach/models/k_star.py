"""The search for k*, in one pass over the channels."""

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**17  # A chunk's logits fit in the CPU cache.
GPU_CHUNK_ELEMENTS = 2**25


def count_correct_by_k(features: Tensor, weights: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """For k = 1…K, count the rows that the networks' summed logits classify correctly.

    features (networks, N, K), weights (networks, C, K), bias (C,), labels (N,). The logits at k
    are those at k − 1 plus one channel's contribution, so a running sum gives them all.
    """
    count_correct = _count_by_running_sum if features.is_cpu else _count_by_cumulative_sum
    return count_correct(features, weights, bias, labels)


def count_correct_tags_by_k(
    features: Tensor, weights: Tensor, bias: Tensor, tags: Tensor
) -> Tensor:
    """As `count_correct_by_k` for (N, C) `tags` of 0 and 1. A row counts by its right share."""
    logits, counts = bias.repeat(len(tags), 1), []
    for channel, column in zip(features.unbind(2), weights.unbind(2), strict=True):
        counts.append(((logits.addmm_(channel.T, column) > 0) == tags).sum())
    return torch.stack(counts) / tags.shape[1]


def _count_by_cumulative_sum(
    features: Tensor, weights: Tensor, bias: Tensor, labels: Tensor
) -> Tensor:
    """Launch a few large kernels, which is faster on a GPU."""
    size = max(1, GPU_CHUNK_ELEMENTS // weights[0].numel())
    counts = []
    for chunk, expected in zip(features.split(size, dim=1), labels.split(size), strict=True):
        contributions = (chunk[..., None] * weights.mT[:, None]).sum(0)  # (n, K, C)
        counts.append(((contributions.cumsum(1) + bias).argmax(2) == expected[:, None]).sum(0))
    return torch.stack(counts).sum(0)


def _count_by_running_sum(
    features: Tensor, weights: Tensor, bias: Tensor, labels: Tensor
) -> Tensor:
    class_count, channels = weights.shape[1:]
    columns = weights.permute(2, 1, 0).contiguous()  # (K, C, networks)
    # Ties go to the first class, as with argmax: dead channels and no bias make all logits zero.
    start = bias - 1e-30 * torch.arange(class_count, device=bias.device)
    correct = torch.zeros(channels, dtype=torch.int64, device=features.device)
    size = max(64, CHUNK_ELEMENTS // class_count)
    for chunk, expected in zip(features.split(size, dim=1), labels.split(size), strict=True):
        rows = torch.stack([part.t().contiguous() for part in chunk], dim=1)  # (K, networks, n)
        logits = start[:, None].repeat(1, len(expected))  # (C, n)
        best, label_logit = rows.new_empty(2, channels, 1, len(expected))
        expected = expected[None]
        for column, row, best_at_k, label_logit_at_k in zip(
            columns, rows, best, label_logit, strict=True
        ):
            logits.addmm_(column, row)
            torch.amax(logits, 0, keepdim=True, out=best_at_k)
            torch.gather(logits, 0, expected, out=label_logit_at_k)
        correct += (label_logit == best).sum((1, 2))
    return correct


def select_k_star(correct: Tensor, minimum: int = 1) -> int:
    """Return the smallest k ≥ `minimum` that maximises `correct[k - 1]`."""
    minimum = min(minimum, len(correct))
    return int(correct[minimum - 1 :].argmax()) + minimum
