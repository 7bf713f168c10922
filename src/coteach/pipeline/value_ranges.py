"""One scale for a data set's images of more than 8 bits, so that brightness is comparable."""

import math
from collections.abc import Mapping

import numpy as np

from coteach.data.deep_images import Kind, estimate_value_range, read_deep_values, sample_values
from coteach.data.images import ValueRanges
from coteach.data.listing import Rows
from coteach.data.sources import Source, read_bytes
from coteach.errors import StorageError
from coteach.parallel import map_ordered

SAMPLE_SIZE = 64


def choose_value_ranges(training_rows: Rows, kinds: Mapping[Source, Kind]) -> ValueRanges:
    """The sample is the images with the smallest digests, so most of it stays as data is added."""
    ranges = []
    for kind in sorted(set(kinds.values())):
        sources = {row.digest: row.source for row in training_rows if kinds.get(row.source) == kind}
        if digests := sorted(sources)[:SAMPLE_SIZE]:
            samples = map_ordered(_sample_image, sorted(sources[digest] for digest in digests))
            low, high = estimate_value_range(list(samples), kind)
            is_conventional = low == 0 and (kind != "float" or high in (1, 255))
            ranges.append(
                (kind, (0.0, float(high)) if is_conventional else _round_range(low, high))
            )
    return tuple(ranges)


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Widens it to a grid of 8 to 16 steps, so that a similar sample keeps the cached features."""
    step = 2.0 ** (math.floor(math.log2(high - low)) - 3)
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _sample_image(source: Source) -> np.ndarray:
    try:
        return sample_values(read_deep_values(read_bytes(source))[0])
    except StorageError:
        raise
    except Exception:  # Decoding reports a damaged image.
        return np.empty(0)
