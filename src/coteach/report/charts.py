"""Line charts as inline SVG coordinates. Importing matplotlib would slow down every run."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 400, 170
MAX_POINTS = 400

Series = Mapping[str, Sequence[tuple[float, float]]]


class Chart(NamedTuple):
    lines: dict[str, str]  # name: SVG points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marker: float | None


def build_line_chart(
    series: Series, y_format: str, log_x: bool = False, marker: float | None = None
) -> Chart | None:
    points = [point for line in series.values() for point in line]
    if len(points) < 2:
        return None
    transform = math.log if log_x else float
    (left, right), (low, high) = ((min(axis), max(axis)) for axis in zip(*points, strict=True))

    def scale_x(x: float) -> float:
        return round(
            WIDTH * (transform(x) - transform(left)) / (transform(right) - transform(left) or 1), 1
        )

    def scale_y(y: float) -> float:
        return round(HEIGHT * (high - y) / (high - low or 1), 1)

    xs = {
        round(left * (right / left) ** (n / 4) if log_x else left + (right - left) * n / 4)
        for n in range(5)
    }
    return Chart(
        {
            name: " ".join(
                f"{scale_x(x)},{scale_y(y)}"
                for x, y in [*line[:50], *line[50 :: 1 + len(line) // MAX_POINTS]]
            )
            for name, line in series.items()
        },
        [(scale_x(x), f"{x:,}") for x in sorted(xs)],
        [(scale_y(y), format(y, y_format)) for y in {low, (low + high) / 2, high}],
        None if marker is None else scale_x(marker),
    )
