"""Commands that are printed for the user to paste into a shell."""

import re
import shlex
from collections.abc import Iterable

from coteach import files

_CMD_SAFE_WORD = re.compile(r"[\w./\\:=+-]+")


def join_command(words: Iterable[object]) -> str:
    return " ".join(map(_quote_for_cmd if files.IS_WINDOWS else shlex.quote, map(str, words)))


def _quote_for_cmd(word: str) -> str:
    """cmd.exe knows only double quotes, and expands `%NAME%` even inside them."""
    if _CMD_SAFE_WORD.fullmatch(word):
        return word
    word = re.sub(r'(\\+)(?=["%]|\Z)', r"\1\1", word)  # A backslash would escape the next quote.
    return '"' + word.replace('"', '""').replace("%", '"^%"') + '"'
