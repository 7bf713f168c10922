"""Runs one command, and turns its outcome into a message and an exit status."""

import os
import sys

import typer

from coteach.cli import INTERRUPTED_STATUS
from coteach.cli.commands import app
from coteach.cli.output import escape_control_characters, log_to_stderr
from coteach.errors import CoteachError, UsageError, use_flag_names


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
        status = _print_error(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        status = _print_error(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}"
        )
    except MemoryError:
        status = _print_error("out of memory")
    except typer.Abort:
        status = INTERRUPTED_STATUS
    except typer.TyperException as error:
        status = _print_error(error.format_message(), 2) if error.format_message() else 2
    return status or 0


def _print_error(message: str, status: int = 1) -> int:
    print(f"error: {escape_control_characters(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
