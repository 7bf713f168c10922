"""Byte offsets of XML elements, for edits that preserve the rest of the file."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.parsers import expat

_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")


class Span(NamedTuple):
    tags: tuple[str, ...]  # from below the root down to the element
    start: int
    content_start: int  # the end of the start tag
    stop: int


def iterate_spans(content: bytes) -> Iterator[Span]:
    """Yield every element, in the order of the end tags."""
    parser, spans = expat.ParserCreate(), []
    stack: list[tuple[str, int]] = []

    def find_tag_end(offset: int) -> int:
        return next(_TAG.finditer(content, offset)).end()

    def close_element(_tag: str) -> None:
        tags, start = tuple(tag for tag, _ in stack[1:]), stack.pop()[1]
        content_start = find_tag_end(start)
        is_empty = content.endswith(b"/>", start, content_start)
        stop = content_start if is_empty else find_tag_end(parser.CurrentByteIndex)
        spans.append(Span(tags, start, content_start, stop))

    parser.StartElementHandler = lambda tag, _: stack.append((tag, parser.CurrentByteIndex))
    parser.EndElementHandler = close_element
    parser.Parse(content, True)
    return iter(spans)


def replace_spans(content: bytes, replacements: list[tuple[int, int, bytes]]) -> bytes:
    """Apply disjoint replacements, each a start, a stop and the new bytes."""
    parts, offset = [], 0
    for start, stop, replacement in sorted(replacements):
        parts += [content[offset:start], replacement]
        offset = stop
    return b"".join([*parts, content[offset:]])
