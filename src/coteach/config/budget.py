"""How much computation a quality may spend on features, and the share of images that it buys.

Costs count multiplications, not seconds, so that every machine makes the same plan.
"""

import math
from typing import NamedTuple

from coteach.config.settings import DINOV2_BASE, DINOV2_SMALL, SIGLIP2_BASE

# Multiplications for each pixel: the weights of the blocks, divided by the area of a patch.
_COSTS = {DINOV2_SMALL: 21e6 / 14**2, DINOV2_BASE: 85e6 / 14**2, SIGLIP2_BASE: 85e6 / 16**2}
MIN_CASCADE_SHARE = 0.1


class Budget(NamedTuple):
    """The cost of the quality's backbone, at its full size, on every image or on `min_image_count`
    images. A first pass at `first_pass_size` leaves the rest for the `cascade`."""

    cascade: str
    first_pass_size: int
    min_image_count: float

    def compute_share(
        self, image_count: int, full_cost: float, first_pass_cost: float, cascade_cost: float
    ) -> float:
        """The share of the images that the large backbone can take. Costs are for one image."""
        spare_cost = full_cost * max(self.min_image_count / image_count, 1) - first_pass_cost
        share = max(spare_cost / cascade_cost, MIN_CASCADE_SHARE)
        return share if share < 1 - MIN_CASCADE_SHARE else 1  # A gate would save too little.


BUDGETS = {
    "default": Budget(SIGLIP2_BASE, 140, 3750),
    "best": Budget(SIGLIP2_BASE, 224, math.inf),
}


def estimate_cost(backbone: str, size: int) -> float:
    """The multiplications for one image. An unknown backbone counts as a ViT-B/16."""
    return _COSTS.get(backbone, _COSTS[SIGLIP2_BASE]) * size**2
