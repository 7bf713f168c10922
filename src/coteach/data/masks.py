"""Segmentation masks that are stored beside their images."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

from coteach.data.images import decode_image
from coteach.data.sources import Source, read_bytes
from coteach.data.sources.filesystem import map_requests
from coteach.data.splits import split_words
from coteach.errors import UnreadableImageError
from coteach.urls import is_url

MASK = "a segmentation mask"
MAX_MASK_COLOURS = 32
ANNOTATION_NAMES = {
    *(
        "annotations",
        "annotation",
        "labels",
        "masks",
        "mask",
        "trimaps",
        "groundtruth",
        "truth",
        "gt",
    ),
    *("segmentation", "segmentations", "segmentationclass", "segmentationobject"),
}

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_MASK_SUFFIX = re.compile(r"[ _.-](mask|seg|segmentation|gt)([ _-]?\d+)?$", re.IGNORECASE)


def find_masks(directory: str, names: Collection[str]) -> list[str]:
    """Find `a_mask.png` beside `a.png`, or `a.png` of a few flat colours beside `a.jpg`."""
    lossless = {name: name.rpartition(".")[0] for name in names if name.lower().endswith(_LOSSLESS)}
    if not lossless:
        return []
    stems = Counter(name.rpartition(".")[0] for name in names)
    named = [
        n
        for n, stem in lossless.items()
        if (m := _MASK_SUFFIX.search(stem)) and stem[: m.start()] in stems
    ]
    lossy_stems = stems - Counter(lossless.values())
    paired = [name for name, stem in lossless.items() if stem in lossy_stems]
    paths = (f"{directory}/{name}" for name in paired)
    is_mask = map_requests(_has_few_colours, paths, is_url(directory))
    return named + list(itertools.compress(paired, is_mask))


def is_mask_directory(directory: str, relative_path: str, names: Sequence[str]) -> bool:
    """A class may be called `mask` too, so the colours of a sample of the images are counted."""
    sample = names[:: 1 + len(names) // 3]
    is_named = bool(ANNOTATION_NAMES & set(split_words(relative_path)))
    return is_named and all(_has_few_colours(f"{directory}/{name}") for name in sample)


def _has_few_colours(path: str) -> bool:
    try:
        return decode_image(read_bytes(Source(path)), 1).getcolors(MAX_MASK_COLOURS) is not None
    except UnreadableImageError:
        return False
