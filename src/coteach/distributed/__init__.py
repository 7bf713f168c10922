"""The processes that `torchrun` starts. In a single process, every function here is a no-op.

A command runs on rank 0 alone, as in a single process (`run_coordinator`). The other ranks wait for
the functions that it passes to `call_on_all_ranks`, within which every rank runs the same code.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from coteach.errors import CoteachError


@dataclass
class _Coordinator:
    has_workers: bool = True  # False once an error in a shared call has ended them


_COORDINATOR: ContextVar["_Coordinator | None"] = ContextVar("coordinator", default=None)


def get_world_size() -> int:
    """How many ranks run the current code: 1 while the coordinator works alone."""
    return 1 if _COORDINATOR.get() else int(os.environ.get("WORLD_SIZE", 1))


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


def stream_from_ranks[Item, Value](
    function: Callable[[Sequence[Item]], Iterable[Value]], items: Sequence[Item]
) -> Iterable[Value]:
    """What `function` yields for every rank's slice of `items`. A single process streams it."""
    if not _COORDINATOR.get() and get_world_size() == 1:
        return function(items)
    parts = call_on_all_ranks(map_on_ranks, functools.partial(_collect, function), items)
    return itertools.chain.from_iterable(parts)


def _collect[Item, Value](
    function: Callable[[Sequence[Item]], Iterable[Value]], items: Sequence[Item]
) -> list[Value]:
    return list(function(items))


def run_coordinator[Value](function: Callable[[], Value], device: str) -> Value:
    """Call `function` on rank 0, served by the others. Every rank gets its result, or its error."""
    if get_world_size() == 1:
        return function()
    with join_process_group(device):
        outcome: Any
        if get_rank() == 0:
            token = _COORDINATOR.set(coordinator := _Coordinator())
            try:
                outcome = function()
            except (CoteachError, OSError) as error:
                outcome = error
            finally:
                _COORDINATOR.reset(token)
            if coordinator.has_workers:
                broadcast_object(outcome)
        else:
            while isinstance(outcome := broadcast_object(None), functools.partial):
                outcome()
    if isinstance(outcome, Exception):
        raise outcome
    result: Value = outcome
    return result


def call_on_all_ranks[**Parameters, Value](
    function: Callable[Parameters, Value], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Value:
    """Returns this rank's result. The function and its arguments must be picklable."""
    if not (coordinator := _COORDINATOR.get()):
        return function(*args, **kwargs)
    token, coordinator.has_workers = _COORDINATOR.set(None), False
    try:
        broadcast_object(call := functools.partial(function, *args, **kwargs))
        result, coordinator.has_workers = call(), True
    finally:
        _COORDINATOR.reset(token)
    return result


def broadcast_object[Value](value: Value) -> Value:
    """Rank 0's `value`, on every rank."""
    if get_world_size() == 1:
        return value
    import torch.distributed as dist

    values = [value]
    dist.broadcast_object_list(values)
    return value if get_rank() == 0 else values[0]
