"""The command line: a thin shell over `coteach.api`, which it imports only once it has to."""

import atexit
import contextlib
import gc
import os
import sys

import typer

from coteach.cli.commands import app
from coteach.cli.output import escape_control_characters, log_to_stderr
from coteach.errors import CoteachError, use_flag_names


def main() -> None:
    # numpy and scipy each have a pool of threads, whose busy waiting would starve the other's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "8")
    gc.set_threshold(200_000)  # Imports and long lists of rows make many objects, and no garbage.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    exit_status: list[int] = []
    atexit.register(_skip_finalisation, exit_status)  # Registered first, so it runs last.
    exit_status.append(run_command(sys.argv[1:]))
    sys.exit(exit_status[0])


def run_command(arguments: list[str]) -> int:
    """Run one command in this process, and return its exit status."""
    try:
        with use_flag_names(), log_to_stderr():
            status = app(arguments, prog_name="coteach", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `coteach predict … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except CoteachError as error:
        status = _print_error(str(error))
    except OSError as error:
        status = _print_error(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}"
        )
    except MemoryError:
        status = _print_error("out of memory")
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except typer.TyperException as error:
        status = _print_error(error.format_message(), 2) if error.format_message() else 2
    if status == 130:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
    return status or 0


def _skip_finalisation(exit_status: list[int]) -> None:
    """End a completed command without tearing down torch's modules, which is slow."""
    if exit_status:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_status[0])


def _print_error(message: str, status: int = 1) -> int:
    print(f"error: {escape_control_characters(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
