"""The errors that a user is meant to read, and the formatting of their messages."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

FILE_NOT_FOUND = "file not found"  # the reason for skipping a missing image

_SCRIPT_CONTROLS = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060"  # no bidirectional override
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
        return name if value is None else f"{name}={quote_name(value)}"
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
        f"did you mean {quote_name(closest[0])}?"
        if closest
        else f"choose from {format_names(choices, 30)}"
    )
    return error_type(f"unknown {kind} {quote_name(name)}; {hint}")


def is_displayable(character: str) -> bool:
    """Unlike `str.isprintable`, this allows the joiners, marks and spaces that scripts need."""
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _SCRIPT_CONTROLS


def quote_name(value: object) -> str:
    """`repr(value)`, in which every displayable character is as it was typed."""

    def restore_character(escape: re.Match[str]) -> str:
        digits = escape[1] or escape[2]
        return (
            chr(int(digits, 16)) if digits and is_displayable(chr(int(digits, 16))) else escape[0]
        )

    return re.sub(r"\\(?:u([0-9a-f]{4})|x([0-9a-f]{2})|\\)", restore_character, repr(value))


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    names = list(names)
    text = ", ".join(quote_name(name) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def summarise_error(error: BaseException) -> str:
    """The first line of a library's error, truncated to fit in a `CoteachError`."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
