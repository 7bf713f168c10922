"""The command line: a thin shell over `coteach.api`, which it imports only once it has to."""

import atexit
import contextlib
import gc
import os
import signal
import sys

INTERRUPTED_STATUS = 130


def main() -> None:
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    exit_status: list[int] = []
    atexit.register(_skip_finalisation, exit_status)  # Registered first, so it runs last.
    try:
        gc.set_threshold(200_000)  # Imports and lists of rows make many objects, and no garbage.
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        status = run_command(sys.argv[1:])
    except BaseException:
        if not interrupts:  # An interrupted import can raise any error.
            raise
        status = INTERRUPTED_STATUS
    if status == INTERRUPTED_STATUS:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
    exit_status.append(status)
    sys.exit(status)


def run_command(arguments: list[str]) -> int:
    """Run one command in this process, and return its exit status."""
    from coteach.cli import runner  # `main` must handle Ctrl-C before this slow import.

    return runner.run_command(arguments)


def _skip_finalisation(exit_status: list[int]) -> None:
    """End a completed command without tearing down torch's modules, which is slow."""
    if exit_status:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_status[0])
