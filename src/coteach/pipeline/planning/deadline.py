"""A time limit as a budget, from speeds that are measured during the run."""

import functools
import itertools
import math
import time

import numpy as np

from coteach import progress
from coteach.auditing.auditor import LabelAuditor
from coteach.data.listing import Listing
from coteach.errors import CoteachError, format_parameter
from coteach.features.frozen import FrozenBackbone
from coteach.inference.engines import run_inference
from coteach.pipeline.planning.sample import list_digests

IMAGES_PER_THREAD, GPU_IMAGE_COUNT = 5, 512  # on which a backbone is timed
# The steps that run no backbone, as multiples of the time of `_measure_unit`.
FIXED_UNITS, UNITS_PER_IMAGE, CASCADE_UNITS = 35, 0.02, 40


class Deadline:
    def __init__(self, listing: Listing, limit: float, start_time: float) -> None:
        self.limit, self.start_time = limit, start_time
        self.digests = list_digests(listing)
        self.sources = sorted(
            itertools.islice((row.source for row in listing.rows if row.digest), GPU_IMAGE_COUNT)
        )
        self.unit_seconds = _measure_unit()
        self._seconds_per_cost: dict[str, float] = {}

    def check_first_pass(self, backbone: FrozenBackbone, image_count: float) -> None:
        """Raises CoteachError, with the least time, if the limit does not allow the first pass."""
        seconds = image_count * self._estimate_image_seconds(backbone)
        if (missing := seconds - self._get_spare_seconds()) > 0:
            raise CoteachError(
                f"these {len(self.digests):,} images need at least "
                f"{math.ceil(self.limit + missing)} seconds on this machine, which is over "
                f"{format_parameter('time_limit', f'{self.limit:g}')}"
            )

    def allows_pass(self, backbone: FrozenBackbone) -> bool:
        return self._get_spare_seconds(backbone) > 0

    def allows_cascade(self, backbone: FrozenBackbone) -> bool:
        """Whether there is time to prepare a large backbone, and as much again to use it."""
        return self._get_spare_seconds(backbone) > 2 * CASCADE_UNITS * self.unit_seconds

    def compute_image_count(self, backbone: FrozenBackbone, large: FrozenBackbone) -> float:
        """How many images `large` can take, after the rest of `backbone`'s pass."""
        image_seconds = self._estimate_image_seconds(large)
        return self._get_spare_seconds(backbone) / image_seconds

    def _get_spare_seconds(self, backbone: FrozenBackbone | None = None) -> float:
        """The time that the fixed steps, and the rest of `backbone`'s pass, leave."""
        seconds = self.unit_seconds * (FIXED_UNITS + UNITS_PER_IMAGE * len(self.digests))
        if backbone:
            image_count = backbone.open_shards().count_missing(self.digests)
            seconds += image_count * self._estimate_image_seconds(backbone)
        return self.start_time + self.limit - time.monotonic() - seconds

    def _estimate_image_seconds(self, backbone: FrozenBackbone) -> float:
        if backbone.name not in self._seconds_per_cost:
            self._seconds_per_cost[backbone.name] = self._time_image(backbone) / backbone.cost
        return self._seconds_per_cost[backbone.name] * backbone.cost

    def _time_image(self, backbone: FrozenBackbone) -> float:
        thread_count = backbone.runtime.thread_count
        is_cpu = backbone.runtime.device == "cpu"
        sources = self.sources[: IMAGES_PER_THREAD * thread_count if is_cpu else None]
        engine = backbone.create_engine(len(sources))
        run_engine = functools.partial(run_inference, engine, backbone.preprocessing, title="")
        with progress.suppress_messages():
            list(run_engine(sources[:thread_count]))  # The first call allocates memory.
            start_time = time.monotonic()
            list(run_engine(sources))
        return (time.monotonic() - start_time) / len(sources)


def _measure_unit() -> float:
    """The seconds of a small audit, which mixes Python and linear algebra as the later steps do."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=400)
    features = random.normal(size=(10, 256))[labels] + 4 * random.normal(size=(400, 256))
    start_time = time.monotonic()
    LabelAuditor().fit(features.astype(np.float32), labels)
    return time.monotonic() - start_time
