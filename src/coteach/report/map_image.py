"""The map of the data as pictures, in the colours that the review page uses."""

import base64
import colorsys
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from coteach.auditing.layout import Layout
from coteach.storage.findings import Findings

SIDE, MARGIN, MAX_DRAWN_COUNT, MAX_NAMED_COUNT = 640, 12, 10_000, 20
NEUTRAL, WRONG = (150, 158, 172), (214, 48, 32)
GOLDEN_RATIO = 0.618034  # Successive hues stay far apart.


class MapImages(NamedTuple):
    by_label: str  # PNG, in base 64
    by_p_wrong: str
    legend: list[tuple[str, str]]  # the largest classes, with their CSS colours


def get_class_colour(label: int) -> tuple[int, ...]:
    channels = colorsys.hls_to_rgb(label * GOLDEN_RATIO % 1, (0.42, 0.6)[label // 8 % 2], 0.75)
    return tuple(round(255 * value) for value in channels) if label >= 0 else NEUTRAL


def format_class_colour(label: int) -> str:
    return f"#{bytes(get_class_colour(label)).hex()}"


def draw_maps(layout: Layout, findings: Findings) -> MapImages:
    rows, points = layout.rows[:MAX_DRAWN_COUNT], layout.points[:MAX_DRAWN_COUNT]
    labels, p_wrong = findings["label"][rows], np.nan_to_num(findings["p_wrong"][rows])
    shades = np.rint(NEUTRAL + p_wrong[:, None].round(1) * np.subtract(WRONG, NEUTRAL)).astype(int)
    order, counts = np.argsort(p_wrong), np.bincount(labels[labels >= 0])
    largest = np.argsort(-counts, kind="stable")[: min(MAX_NAMED_COUNT, np.count_nonzero(counts))]
    return MapImages(
        _draw_points(points, list(map(get_class_colour, labels.tolist()))),
        _draw_points(points[order], list(map(tuple, shades[order].tolist()))),
        [(findings.classes[label], format_class_colour(label)) for label in largest.tolist()],
    )


def _draw_points(points: np.ndarray, colours: list[tuple[int, ...]]) -> str:
    image, radius = Image.new("RGBA", (SIDE, SIDE)), 4 if len(points) < 2000 else 2
    draw = ImageDraw.Draw(image)
    for centre, colour in zip(
        (MARGIN + points * (SIDE - 2 * MARGIN)).tolist(), colours, strict=True
    ):
        draw.circle(centre, radius, colour)
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
