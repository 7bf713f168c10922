"""The package's logger, and progress bars on standard error."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table

_suppressed = ContextVar("suppressed", default=os.environ.get("RANK", "0") != "0")

logger = logging.getLogger("coteach")
logger.addFilter(lambda _: not _suppressed.get())


class Bar:
    """The state of a command's one bar. Work is in any unit; its speed is that of the current step.

    Attributes:
        remaining_work: Of the current step and of all later ones.
        end_time: The estimate, on the monotonic clock; None until a speed has been measured.
    """

    def __init__(self) -> None:
        self.title, self.count_text, self.remaining_work = "Starting", "", 0.0
        self.start_time = time.monotonic()
        self.end_time: float | None = None

    def __rich__(self) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        now = time.monotonic()
        left = max((self.end_time or now) - now, 0)
        total = now - self.start_time + left if left else None
        row = Table.grid(padding=(0, 1))
        row.add_row(
            ProgressBar(total, now - self.start_time, width=24),
            Text(f"{self.title}{self.count_text}"),
            Text(f"about {format_duration(left)} left" if left else ""),
        )
        return row


_bar = ContextVar[Bar | None]("bar", default=None)


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 90:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 90 else f"{max(round(seconds), 1)} s"


@contextmanager
def suppress_messages() -> Iterator[None]:
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


@contextmanager
def open_bar() -> Iterator[Bar]:
    """All the steps in the block share one bar. It is drawn on terminals and in notebooks only, and
    not if the logger's own level is above INFO."""
    if outer := _bar.get():
        yield outer
        return
    from rich.console import Console
    from rich.live import Live

    bar, console = Bar(), Console(stderr=True, soft_wrap=True)
    is_interactive = console.is_terminal or console.is_jupyter
    is_drawn = is_interactive and not _suppressed.get() and logger.level <= logging.INFO
    live = Live(bar, console=console, transient=True, redirect_stdout=False)
    token = _bar.set(bar)
    try:
        with live if is_drawn else nullcontext():
            yield bar
    finally:
        _bar.reset(token)


def expect_work(amount: float) -> None:
    """Set the work that remains in the command, in the unit of its steps' `item_cost`."""
    if (bar := _bar.get()) and not _suppressed.get():
        bar.remaining_work = amount


def start_step(title: str) -> None:
    """Name a step that has no count of items."""
    if (bar := _bar.get()) and not _suppressed.get():
        bar.title = title


@contextmanager
def show_bar(title: str, total: int, item_cost: float = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished items. A step without `item_cost` is no part of the
    expected work, so it estimates only its own time."""
    with nullcontext(Bar()) if _suppressed.get() else open_bar() as bar:
        bar.title, start_time, finished_count = title, time.monotonic(), 0

        def advance(count: int) -> None:
            nonlocal finished_count
            finished_count += count
            bar.remaining_work -= count * item_cost
            left = max(total - finished_count, bar.remaining_work / item_cost if item_cost else 0)
            now = time.monotonic()
            bar.count_text = f" ({finished_count / max(total, 1):.0%})"
            if finished_count:
                bar.end_time = now + left * (now - start_time) / finished_count

        try:
            yield advance
        finally:
            bar.count_text = ""
