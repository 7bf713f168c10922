"""The package's logger, and progress bars on standard error."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_suppressed = ContextVar("suppressed", default=os.environ.get("RANK", "0") != "0")

logger = logging.getLogger("coteach")
logger.addFilter(lambda _: not _suppressed.get())


@contextmanager
def suppress_messages() -> Iterator[None]:
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


@contextmanager
def show_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. It is drawn on terminals and in notebooks only, and
    not if the logger's own level is above INFO."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=_suppressed.get() or logger.level > logging.INFO or not is_interactive,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)
