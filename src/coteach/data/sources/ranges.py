"""Many members of remote archives, downloaded with few requests."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from coteach.data.sources.remote import RemoteClient, map_concurrently
from coteach.parallel import map_ordered

MAX_WINDOW_BYTES = 128 * 2**20  # Ranges are reordered and merged within a window of this size.
MAX_REQUEST_BYTES = 8 * 2**20
# A gap is downloaded if it is at most MAX_GAP_BYTES + MAX_GAP_RATIO × the next range's length.
MAX_GAP_BYTES, MAX_GAP_RATIO = 2**15, 2


class ByteRange(NamedTuple):
    url: str
    start: int
    end: int


def download_ranges(client: RemoteClient, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
    """Yield the bytes of each range in order, downloading one window ahead. A range of a missing
    object yields no bytes."""

    def download_group(group: list[ByteRange]) -> dict[ByteRange, bytes]:
        (url, start, _), end = group[0], max(item.end for item in group)
        try:
            content = client.read_range(url, start, end - start)
        except FileNotFoundError:
            content = b""
        return {item: content[item.start - start : item.end - start] for item in group}

    def download_window(window: list[ByteRange]) -> list[bytes]:
        contents: dict[ByteRange, bytes] = {}
        for part in map_concurrently(download_group, _group_adjacent_ranges(window)):
            contents |= part
        return [contents[item] for item in window]

    for contents in map_ordered(download_window, _split_windows(ranges), 1, 1):
        yield from contents


def _split_windows(ranges: Iterable[ByteRange]) -> Iterator[list[ByteRange]]:
    window, size = [], 0
    for item in ranges:
        window.append(item)
        size += item.end - item.start
        if size >= MAX_WINDOW_BYTES:
            yield window
            window, size = [], 0
    yield window


def _group_adjacent_ranges(ranges: Iterable[ByteRange]) -> list[list[ByteRange]]:
    groups: list[list[ByteRange]] = []
    for item in sorted(set(ranges)):
        max_gap = MAX_GAP_BYTES + MAX_GAP_RATIO * (item.end - item.start)
        if (
            groups
            and item.url == groups[-1][0].url
            and item.start - groups[-1][-1].end <= max_gap
            and item.end - groups[-1][0].start <= MAX_REQUEST_BYTES
        ):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
