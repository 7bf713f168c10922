"""Data parallelism that is invisible to a method.

A network runs on this rank's rows of a batch, and the logits are gathered. So every rank computes
the whole loss, and selection is over the global batch by construction.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from coteach.distributed import get_rank, get_world_size


def get_rank_slice(count: int, rank: int | None = None) -> slice:
    """The ranks' shares differ by at most one row."""
    rank, world_size = get_rank() if rank is None else rank, get_world_size()
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


def gather_rows(local: Tensor, count: int) -> Tensor:
    """Gathers `count` rows from the ranks' slices. Each rank gets the gradient of its slice."""
    return local if get_world_size() == 1 else _GatherRows.apply(local, count)


class ShardedRows:
    """A batch of which this rank holds its slice. Indexing it gathers the other ranks' rows."""

    def __init__(self, local: Tensor, count: int) -> None:
        self.local, self.count = local, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Tensor:
        return self._all_rows[index]

    @functools.cached_property
    def _all_rows(self) -> Tensor:
        return gather_rows(self.local, self.count)


Inputs = Tensor | ShardedRows


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, count: int) -> Tensor:
        ranks = range(get_world_size())
        padded = local.new_zeros(-(-count // len(ranks)), *local.shape[1:])
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in ranks]
        dist.all_gather(parts, padded)
        shares = [get_rank_slice(count, rank) for rank in ranks]
        return torch.cat([part[: s.stop - s.start] for part, s in zip(parts, shares, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The ranks' gradients must add up, and DistributedDataParallel averages them.
        return gradient[get_rank_slice(len(gradient))] * get_world_size(), None


def average_over_ranks(tensors: Sequence[Tensor]) -> None:
    """Averages `tensors` in place, with one all-reduce."""
    if get_world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))
