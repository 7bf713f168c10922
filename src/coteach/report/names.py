"""Short forms of class names, for the report and the review page."""

import os
import re
import unicodedata
from collections.abc import Iterable

MAX_PLAIN_LENGTH, MIN_ELIDED_LENGTH = 16, 9
HEAD_LENGTH, MAX_KEPT_PREFIX = 3, 6


def abbreviate_names(names: Iterable[str]) -> dict[str, str]:
    """Elides the middle of a long prefix that a name shares with another."""
    composed = {name: unicodedata.normalize("NFC", name) for name in names}
    ordered = ["", *sorted(composed.values()), ""]
    lengths = {
        text: max(len(os.path.commonprefix([text, other])) for other in (before, after))
        for before, text, after in zip(ordered, ordered[1:], ordered[2:], strict=False)
    }

    def abbreviate_name(name: str, text: str) -> str:
        prefix = text[: lengths[text]]
        start = max(len(re.sub(r"[^\W_]*$", "", prefix)), len(prefix) - MAX_KEPT_PREFIX)
        is_elided = len(text) > MAX_PLAIN_LENGTH and start >= MIN_ELIDED_LENGTH
        return f"{text[:HEAD_LENGTH]}…{text[start:]}" if is_elided else name

    return {name: abbreviate_name(name, text) for name, text in composed.items()}
