"""Estimates of the accuracy and the noise rate from a reviewed random sample."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

Z_95 = 1.959964


class Interval(NamedTuple):
    """An estimated proportion with its 95% interval.

    Attributes:
        estimate: The point estimate, from 0 to 1.
        low: The lower bound.
        high: The upper bound.
    """

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"

    def move_to(self, estimate: float) -> "Interval":
        """Return the interval shifted to `estimate` and clipped to [0, 1]. A lower bound of 0 stays
        0."""
        offset = estimate - self.estimate
        low = max(self.low + offset, 0.0) if self.low else 0.0
        return Interval(estimate, float(low), float(min(self.high + offset, 1)))


class SpotCheck(NamedTuple):
    """The result of reviewing a random sample of images.

    Attributes:
        images: The number of reviewed images.
        accuracy: The share of them that the model predicts correctly, with its Wilson interval.
        noise_rate: The share of them whose given label is wrong, with its Wilson interval.
    """

    images: int
    accuracy: Interval
    noise_rate: Interval


def shuffle_by_name(names: Sequence[str]) -> list[int]:
    """Return the indices sorted by a hash of each name, so that a longer check, or one of a
    retrained run, starts with the same images."""
    keys = [hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names]
    return sorted(range(len(names)), key=keys.__getitem__)


def compute_wilson_interval(success_count: float, count: int) -> Interval:
    """Return the 95% Wilson interval. `scipy.stats` has it, but takes half a second to import."""
    share, spread = success_count / count, Z_95**2 / count
    radius = (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    low, high = ((share + spread / 2 + sign * radius) / (1 + spread) for sign in (-1, 1))
    return Interval(share, max(low, 0.0), min(high, 1.0))


def score_spot_check(
    true: Sequence[str], given: Sequence[str | None], predicted: Sequence[str | None]
) -> SpotCheck:
    """Compare `given` and `predicted` with `true`. An image of no class has the true label "",
    which counts against both."""
    correct_count = sum(a == b for a, b in zip(true, predicted, strict=True))
    wrong_count = sum(a != b for a, b in zip(true, given, strict=True))
    return SpotCheck(
        len(true),
        compute_wilson_interval(correct_count, len(true)),
        compute_wilson_interval(wrong_count, len(true)),
    )
