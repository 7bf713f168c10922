"""The errors that a user is meant to read, and the formatting of their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

FILE_NOT_FOUND = "file not found"  # the reason for skipping a missing image

_use_flag_names = False


class CoteachError(ValueError):
    """The base class for invalid input. The message is one line that names the cause."""


class UsageError(CoteachError):
    """An argument or a setting is invalid whatever the data. The command line exits with 2."""


class UnreadableImageError(CoteachError):
    """One image cannot be used. The message is the reason given in `skipped.csv`."""


class StorageError(CoteachError):
    """A remote store cannot be reached, or refuses a request. No image is skipped for this."""


class AccessError(StorageError):
    """The credentials do not permit a request."""


class WeightsError(CoteachError):
    """A backbone's weights cannot be downloaded or read."""


class EncodingError(CoteachError):
    """A file is not text in the expected encoding."""


@contextmanager
def use_flag_names() -> Iterator[None]:
    """During the block, messages from every thread name command-line flags, not parameters."""
    global _use_flag_names
    previous, _use_flag_names = _use_flag_names, True
    try:
        yield
    finally:
        _use_flag_names = previous


def format_parameter(name: str, value: object = None) -> str:
    """A parameter, with its `value` if given, as the caller would write it."""
    if not _use_flag_names:
        return name if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if value is None or value is True:
        return f"--{flag}"
    return f"--no-{flag}" if value is False else f"--{flag} {value}"


def build_unknown_name_error(
    kind: str, name: str, choices: Iterable[str], error_type: type[CoteachError] = UsageError
) -> CoteachError:
    """The error for a name that is not one of `choices`, suggesting the closest match."""
    choices = list(choices)
    closest = difflib.get_close_matches(name, choices, n=1)
    hint = (
        f"did you mean {closest[0]!r}?" if closest else f"choose from {format_names(choices, 30)}"
    )
    return error_type(f"unknown {kind} {name!r}; {hint}")


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    names = list(names)
    text = ", ".join(repr(name) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def summarise_error(error: BaseException) -> str:
    """The first line of a library's error, truncated to fit in a `CoteachError`."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
