"""Conversion of boxes to regions of the upright image.

Annotation tools differ in whether they apply EXIF orientation, and no format records it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coteach.data.boxes.base import Box, compute_bounds
from coteach.data.images import Geometry, read_geometry
from coteach.data.sources import Source
from coteach.data.sources.filesystem import map_requests
from coteach.errors import UnreadableImageError, format_parameter
from coteach.progress import logger
from coteach.urls import is_url

STORED, UPRIGHT = FRAMES = "stored", "upright"
TOLERANCE = 0.02  # relative, for aspect ratios and for boxes that exceed their image


class Region(NamedTuple):
    box: str  # as `Source.box`
    problem: str = ""


class _Evidence(NamedTuple):
    declared_frames: tuple[str, ...]  # those whose aspect ratio the declared size has
    frame: str  # that of the boxes; empty if the image alone cannot decide


def compute_regions(boxes: Sequence[Box], orientation: str) -> list[Region]:
    """Return each box's region. `orientation` is the setting `box_orientation`."""
    by_path: dict[str, list[Box]] = defaultdict(list)
    for box in boxes:
        # YOLO's fractions refer to the upright image, as in Ultralytics.
        if box.path and not box.problem and (box.size is not None or orientation == STORED):
            by_path[box.path].append(box)
    found = map_requests(_try_read_geometry, by_path, any(map(is_url, by_path)))
    geometries = {path: item for path, item in zip(by_path, found, strict=True) if item}
    rotated = [path for path, geometry in geometries.items() if geometry.orientation != 1]
    frames = dict.fromkeys(geometries, UPRIGHT) | (
        _infer_frames({path: _find_evidence(by_path[path], geometries[path]) for path in rotated})
        if orientation == "auto"
        else dict.fromkeys(rotated, orientation)
    )
    return [
        _compute_region(box, geometries[box.path], frames[box.path], orientation == "auto")
        if box.path in geometries
        # Reading an unreadable image fails again, where the reason is recorded.
        else Region(_format_region(_normalise_edges(box.edges, _get_declared_size(box) or (1, 1))))
        if box.size is None or _get_declared_size(box)
        else Region(_format_region([0, 0, 1, 1]))
        for box in boxes
    ]


def _try_read_geometry(path: str) -> Geometry | None:
    try:
        return read_geometry(Source(path))
    except UnreadableImageError:
        return None


def _get_declared_size(box: Box) -> Sequence[float] | None:
    return box.size if box.size and all(0 < side < math.inf for side in box.size) else None


def _get_actual_size(geometry: Geometry, frame: str) -> Sequence[float]:
    return geometry.size[::-1] if frame == UPRIGHT and geometry.orientation > 4 else geometry.size


def _has_aspect_ratio(size: Sequence[float], other: Sequence[float]) -> bool:
    return math.isclose(size[0] * other[1], size[1] * other[0], rel_tol=TOLERANCE)


def _get_frame_size(box: Box, geometry: Geometry, frame: str) -> Sequence[float]:
    """Return the size that `box.edges` refer to. The image may have been resized since."""
    actual, declared = _get_actual_size(geometry, frame), _get_declared_size(box)
    if not declared:
        return (1, 1) if box.size is None else actual
    is_transposed = (declared[0] - declared[1]) * (actual[0] - actual[1]) < 0
    return (
        declared[::-1] if is_transposed and _has_aspect_ratio(declared[::-1], actual) else declared
    )


def _find_evidence(boxes: Sequence[Box], geometry: Geometry) -> _Evidence:
    def fits_frame(box: Box, frame: str) -> bool:
        edges = _normalise_edges(box.edges, _get_frame_size(box, geometry, frame))
        return max(edges) <= 1 + TOLERANCE

    size = _get_declared_size(boxes[0])
    declared = tuple(
        f for f in FRAMES if not size or _has_aspect_ratio(size, _get_actual_size(geometry, f))
    )
    fitting = [frame for frame in FRAMES if all(fits_frame(box, frame) for box in boxes)]
    if len(fitting) == 1:
        return _Evidence(declared, fitting[0])
    # The stored size is no evidence: converters copy it from the header, whatever the tool showed.
    return _Evidence(declared, UPRIGHT if declared == (UPRIGHT,) else "")


def _infer_frames(evidence: dict[str, _Evidence]) -> dict[str, str]:
    """An undecided image takes the frame on which all comparable images agree, if there is one."""
    decided = {item for item in evidence.values() if item.frame}

    def iterate_frames() -> Iterator[str]:
        for item in evidence.values():
            comparable = {
                other.frame
                for other in decided
                if item.declared_frames in (FRAMES, other.declared_frames)
            }
            yield item.frame or (comparable.pop() if len(comparable) == 1 else "")

    frames = dict(zip(evidence, iterate_frames(), strict=True))
    if undecided := [path for path, item in evidence.items() if not item.frame]:
        is_inferred = all(frames[path] for path in undecided)
        logger.warning(
            f"The boxes of images with EXIF orientation ({len(undecided):,}, such as "
            f"{undecided[0]}) may refer to the stored pixels or to the upright image. They are "
            + ("read like those of the other rotated images" if is_inferred else "skipped")
            + f"; to decide, set {format_parameter('box_orientation')} to stored or upright."
        )
    return frames


def _compute_region(box: Box, geometry: Geometry, frame: str, is_inferred: bool) -> Region:
    parameter = format_parameter("box_orientation")
    if not frame:
        return Region("", f"EXIF orientation is ambiguous; set {parameter} to stored or upright")
    size, actual = _get_frame_size(box, geometry, frame), _get_actual_size(geometry, frame)
    declared = _get_declared_size(box)
    # Without EXIF orientation, nothing explains a transposed size.
    compared = declared if declared and geometry.orientation <= 4 else size
    if is_inferred and not _has_aspect_ratio(compared, actual):
        return Region(
            "",
            f"the declared size {compared[0]:g}x{compared[1]:g} does not match the image's "
            f"{actual[0]}x{actual[1]}; set {parameter} to use the box regardless",
        )
    edges = _normalise_edges(box.edges, size)
    is_valid = edges[2] > edges[0] and edges[3] > edges[1]
    if frame == STORED and is_valid:
        edges = _apply_orientation(edges, geometry.orientation)
    return Region(_format_region(edges))


def _normalise_edges(edges: Sequence[float], size: Sequence[float]) -> list[float]:
    return [edge / side for edge, side in zip(edges, [*size, *size], strict=True)]


def _apply_orientation(edges: Sequence[float], orientation: int) -> list[float]:
    corners = []
    for x, y in (edges[:2], edges[2:]):
        x, y = (y, x) if orientation > 4 else (x, y)
        corners += [1 - x if orientation in (2, 3, 6, 7) else x]
        corners += [1 - y if orientation in (3, 4, 7, 8) else y]
    return compute_bounds(corners)


def _format_region(edges: Sequence[float]) -> str:
    """Clip fractional `edges` to the image. The text is part of the box's digest."""
    if not all(map(math.isfinite, edges)):
        return ""
    left, top, right, bottom = clipped = [round(min(max(edge, 0), 1), 6) for edge in edges]
    return ",".join(f"{edge:.6f}" for edge in clipped) if right > left and bottom > top else ""
