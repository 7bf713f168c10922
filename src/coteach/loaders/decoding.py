"""Images decoded into one flat buffer. Worker processes run this, so it imports no torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coteach.data.images import Preprocessing
from coteach.data.sources import Source, is_remote_file, read_bytes
from coteach.data.sources.remote import map_requests
from coteach.errors import UnreadableImageError

# The device pads a batch to its largest image, so larger images are resized while decoding.
MAX_DEFERRED_SCALE = 2.5


class Downloaded(NamedTuple):
    source: Source
    content: bytes


Item = Source | Downloaded | bytes | UnreadableImageError


class DecodedChunk(NamedTuple):
    pixels: np.ndarray | Path  # each readable image's (H, W, 3) bytes in turn, or a file of them
    shapes: np.ndarray  # (readable, 4): height, width, and the same once resized
    failures: dict[int, str]  # position in the chunk: reason


def prefetch_items(items: Sequence[Item]) -> Iterator[Item]:
    """Read before dispatch what a decoding worker would read slowly: Parquet, which is efficient
    only in order, and remote files, which need more connections than there are cores."""
    is_remote = any(isinstance(item, Source) and is_remote_file(item) for item in items)
    return map_requests(_download_item, map(_read_embedded_item, items), is_remote)


def _read_embedded_item(item: Item) -> Item:
    return _read_item(item) if isinstance(item, Source) and item.column else item


def _download_item(item: Item) -> Item:
    return _read_item(item) if isinstance(item, Source) and is_remote_file(item) else item


def _read_item(source: Source) -> Item:
    try:
        return Downloaded(source, read_bytes(source))
    except UnreadableImageError as error:
        return error.with_traceback(None)


def decode_item(
    item: Item, preprocessing: Preprocessing, defer_resize: bool = False
) -> tuple[np.ndarray, tuple[int, int]]:
    """(H, W, 3) bytes, and their (height, width) once resized."""
    if isinstance(item, UnreadableImageError):
        raise item
    if isinstance(item, bytes):
        image = preprocessing.decode(item)
    else:
        source, content = item if isinstance(item, Downloaded) else (item, read_bytes(item))
        image = preprocessing.decode(content, source.raw_side, source.box)
    (width, height), box = preprocessing.get_resize_geometry(image.size)
    max_side = MAX_DEFERRED_SCALE * (preprocessing.short_edge or preprocessing.size)
    if not (defer_resize and box == (0, 0, *image.size) and max(image.size) <= max_side):
        image = preprocessing.resize(image)
    return np.asarray(image), (height, width)


def decode_chunk(
    items: Sequence[Item], preprocessing: Preprocessing, defer_resize: bool, path: Path | None
) -> DecodedChunk:
    """A worker process returns its pixels through the file `path`. A pipe would need the parent's
    GIL, and shared memory is small in containers."""
    images, shapes, failures = [np.empty(0, np.uint8)], [], {}
    for position, item in enumerate(items):
        try:
            image, resized_shape = decode_item(item, preprocessing, defer_resize)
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
