"""Images decoded into one flat buffer. Worker processes run this, so it imports no torch."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from coteach.data.images import Preprocessing
from coteach.data.sources import Source, is_remote_file, read_bytes, read_sources
from coteach.errors import UnreadableImageError

# The device pads a batch to its largest image, so larger images are resized while decoding.
MAX_DEFERRED_SCALE = 2.5
MAX_RESIDENT_SCALE = 0.5  # A resident image up to this size is stored as it is, to save memory.


class Downloaded(NamedTuple):
    source: Source
    content: bytes


Item = Source | Downloaded | bytes | UnreadableImageError


class DecodedChunk(NamedTuple):
    pixels: np.ndarray | Path  # each readable image's (H, W, 3) bytes in turn, or a file of them
    shapes: np.ndarray  # (readable, 4): height, width, and the same once resized
    failures: dict[int, str]  # the reason, by index in the chunk


def prefetch_items(items: Sequence[Item]) -> Iterator[Item]:
    """Read before dispatch what a decoding worker would read slowly: Parquet, which is efficient
    only in order, and remote files, which need more connections than there are cores."""
    for method, group in itertools.groupby(items, _choose_prefetch_method):
        if method is None:
            yield from group
            continue
        sources = [item for item in group if isinstance(item, Source)]
        for source, content in zip(sources, read_sources(sources), strict=True):
            yield Downloaded(source, content) if isinstance(content, bytes) else content


def _choose_prefetch_method(item: Item) -> Literal["concurrent", "sequential"] | None:
    if not isinstance(item, Source):
        return None
    return "sequential" if item.column else "concurrent" if is_remote_file(item) else None


def decode_item(
    item: Item, preprocessing: Preprocessing, max_deferred_scale: float = 0
) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the (H, W, 3) pixels, and their (height, width) once resized. An image is left for
    the caller to resize if its long side is at most `max_deferred_scale` times the input's."""
    if isinstance(item, UnreadableImageError):
        raise item
    if isinstance(item, bytes):
        image = preprocessing.decode(item)
    else:
        source, content = item if isinstance(item, Downloaded) else (item, read_bytes(item))
        image = preprocessing.decode(content, source.raw_side, source.box)
    (width, height), box = preprocessing.get_resize_geometry(image.size)
    max_side = max_deferred_scale * (preprocessing.short_edge or preprocessing.size)
    if not (box == (0, 0, *image.size) and max(image.size) <= max_side):
        image = preprocessing.resize(image)
    return np.asarray(image), (height, width)


def decode_chunk(
    items: Sequence[Item],
    preprocessing: Preprocessing,
    max_deferred_scale: float,
    path: Path | None,
) -> DecodedChunk:
    """A worker process returns its pixels through the file `path`. A pipe would need the parent's
    GIL, and shared memory is small in containers."""
    images, shapes, failures = [np.empty(0, np.uint8)], [], {}
    for position, item in enumerate(items):
        try:
            image, resized_shape = decode_item(item, preprocessing, max_deferred_scale)
        except UnreadableImageError as error:
            failures[position] = str(error)
        else:
            images.append(image.ravel())
            shapes.append((*image.shape[:2], *resized_shape))
    if path:
        with path.open("wb") as file:
            file.writelines(image.data for image in images)
    return DecodedChunk(
        path or np.concatenate(images), np.array(shapes, int).reshape(-1, 4), failures
    )
