"""One scale for a data set's images of more than 8 bits, so that brightness is comparable."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from coteach.data.deep_images import Kind, estimate_value_range, read_deep_values, sample_values
from coteach.data.images import ValueRanges
from coteach.data.listing import Rows
from coteach.data.sources import Source, read_bytes
from coteach.errors import StorageError
from coteach.parallel import map_ordered
from coteach.storage.history import History

SAMPLE_SIZE = 64
TOLERANCE = 0.25  # of its width: how far an earlier run's range may be from this data's own


def choose_value_ranges(
    training_rows: Rows, kinds: Mapping[Source, Kind], history: History
) -> ValueRanges:
    """An earlier run's range is kept while it fits, and with it the cached features."""
    ranges = []
    for kind in sorted(set(kinds.values())):
        sources = {row.digest: row.source for row in training_rows if kinds.get(row.source) == kind}
        if digests := sorted(sources)[:SAMPLE_SIZE]:
            samples = map_ordered(_sample_image, sorted(sources[digest] for digest in digests))
            value_range = estimate_value_range(list(samples), kind)
            for earlier, _ in Counter(history.find_value_ranges(sources)).most_common(1):
                if np.allclose(earlier, value_range, 0, TOLERANCE * (earlier[1] - earlier[0])):
                    value_range = earlier
            history.save_value_range(digests, value_range)
            ranges.append((kind, (float(value_range[0]), float(value_range[1]))))
    return tuple(ranges)


def _sample_image(source: Source) -> np.ndarray:
    try:
        return sample_values(read_deep_values(read_bytes(source))[0])
    except StorageError:
        raise
    except Exception:  # Decoding reports a damaged image.
        return np.empty(0)
