"""The processes that `torchrun` starts. In a single process, every function here is a no-op."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from coteach.errors import CoteachError


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def join_process_group(device: str) -> Iterator[None]:
    if get_world_size() == 1:
        yield
        return
    # Optimisers import Dynamo. Loaded after the group exists, it would keep the group's threads
    # alive until the interpreter exits, where they can abort a run that has succeeded.
    import torch._dynamo
    import torch.distributed as dist

    if dist.is_initialized():
        yield
        return
    backend = "gloo"
    if device in {"auto", "cuda"} and torch.cuda.is_available():
        torch.cuda.set_device(get_local_rank() % torch.cuda.device_count())
        # NCCL needs a GPU for each rank.
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count():
            backend = "cpu:gloo,cuda:nccl"
    # The other ranks wait while rank 0 audits, which takes long on millions of images.
    dist.init_process_group(backend, timeout=timedelta(hours=3))
    try:
        yield
    finally:
        dist.destroy_process_group()


def gather_objects[Value](value: Value) -> list[Value]:
    """Every rank's `value`, in rank order."""
    if get_world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def select_share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This rank's slice. It is contiguous, so that ranks read different parts of a file."""
    rank, world_size = get_rank(), get_world_size()
    return items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]


def map_on_ranks[Item, Value](
    function: Callable[[Sequence[Item]], Value], items: Sequence[Item]
) -> list[Value]:
    """Call `function` on each rank's slice of `items`. Every rank gets all results, or an error."""
    if get_world_size() == 1:
        return [function(items)]
    outcome: Any
    try:
        outcome = function(select_share(items))
    except (CoteachError, OSError) as error:
        outcome = error
    outcomes = gather_objects(outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 only. Every rank gets its result, or its error."""
    if get_world_size() == 1:
        return function()
    import torch.distributed as dist

    outcome: list[Any] = [None]
    if get_rank() == 0:
        try:
            outcome[0] = function()
        except (CoteachError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: Value = outcome[0]
    return result
