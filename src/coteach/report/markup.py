"""The report's template environment, and its filters."""

import re

import jinja2
from markupsafe import Markup

# Matches a string's `repr` in a sentence. The lookbehind excludes apostrophes.
_QUOTED_NAME = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_VOTE = re.compile(r"(.+?) ×(\d+)(?:, |$)", re.DOTALL)


def isolate_names(sentence: str) -> Markup:
    """Wrap each quoted name in `<bdi>`, so that right-to-left names do not reorder the text."""
    parts = _QUOTED_NAME.split(sentence)
    return Markup().join(
        Markup("{}<bdi>{}</bdi>{}").format(part[0], part[1:-1], part[-1]) if index % 2 else part
        for index, part in enumerate(parts)
    )


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("coteach.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "percent": lambda share, digits=0: f"{share:.{digits}%}",
    "number": "{:,}".format,
    "isolate_names": isolate_names,
    "parse_votes": _VOTE.findall,
}
