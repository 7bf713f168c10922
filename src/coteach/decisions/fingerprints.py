"""Perceptual hashes, by which a decided image is recognised after it has been saved again."""

import io
from collections.abc import Callable

import numpy as np
from msgspec import structs
from PIL import Image

from coteach.data.images import make_thumbnail
from coteach.data.sources import Source
from coteach.decisions.decision import Decision
from coteach.errors import CoteachError
from coteach.parallel import map_ordered

SIDE = 8  # The hash has SIDE × SIDE bits.
MAX_DISTANCE = 10  # in bits; unrelated images differ in about half of them
MAX_BATCH_SIZE = 100  # Decoding a larger batch would delay a save.


def add_fingerprints(
    decisions: list[Decision], find_source: Callable[[Decision], Source | None]
) -> list[Decision]:
    def add_fingerprint(decision: Decision) -> Decision:
        if decision.fingerprint or decision.withdraws or not (source := find_source(decision)):
            return decision
        return structs.replace(decision, fingerprint=_compute_fingerprint(source))

    if len(decisions) > MAX_BATCH_SIZE:
        return decisions
    return list(map_ordered(add_fingerprint, decisions))


def may_be_same_image(decision: Decision, source: Source) -> bool:
    """False only if both fingerprints are known, and differ."""
    if not decision.fingerprint or not (fingerprint := _compute_fingerprint(source)):
        return True
    return (int(decision.fingerprint, 16) ^ int(fingerprint, 16)).bit_count() <= MAX_DISTANCE


def _compute_fingerprint(source: Source) -> str:
    """Each bit says whether a cell is brighter than the median. Empty for an unreadable image."""
    try:
        thumbnail = Image.open(io.BytesIO(make_thumbnail(source, 8 * SIDE, ())))
    except CoteachError:
        return ""
    cells = np.asarray(thumbnail.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX))
    return np.packbits(cells > np.median(cells)).tobytes().hex()
