"""Thread and process pools. Neither needs a `__main__` guard or much shared memory."""

import contextvars
import functools
import importlib
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import joblib


@functools.cache
def count_cores() -> int:
    """This process's share of the cores that its affinity mask and container quota allow."""
    return max(1, int(joblib.cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def count_compute_threads() -> int:
    """`count_cores`, or the user's `OMP_NUM_THREADS`. torchrun sets that to 1 on its own."""
    requested = "" if "LOCAL_WORLD_SIZE" in os.environ else os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() and int(requested) else count_cores()


@contextmanager
def import_in_background(*modules: str) -> Iterator[None]:
    """Import `modules` on another thread during the block, which must not import them itself."""
    with ThreadPoolExecutor(1) as pool:
        imported = pool.map(importlib.import_module, modules)
        yield
        list(imported)  # Raises any ImportError.


def map_ordered[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int | None = None,
    thread_count: int | None = None,
) -> Iterator[Result]:
    """Like `map`, working on at most `prefetch_count` items beyond the one last yielded."""
    prefetch_count = prefetch_count or 4 * count_cores()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count or min(count_cores(), prefetch_count))
    try:
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class SliceMapper(Protocol):
    """Divides `items` among processes, and returns the result of `function` for every slice."""

    def __call__[Item, Result](
        self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
    ) -> list[Result]: ...


def map_unsliced[Item, Result](
    function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
) -> list[Result]:
    """The `SliceMapper` of one process."""
    return [function(items)]


def create_process_pool(worker_count: int) -> Executor:
    from joblib.externals.loky import ProcessPoolExecutor

    pool: Executor = ProcessPoolExecutor(
        worker_count,
        initializer=_initialise_worker,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    return pool


def _initialise_worker(parent_id: int) -> None:
    """The parent handles Ctrl-C, and a worker must not outlive a parent that is killed."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # On Windows a launcher can stand between the two.
        threading.Thread(target=exit_when_orphaned, daemon=True).start()
