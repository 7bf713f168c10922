"""The lines of a YOLO label file: a class id, and a box, a polygon, or a box with keypoints."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coteach.data.boxes.base import compute_bounds, find_class_code
from coteach.data.sources.paths import DataPath
from coteach.errors import CoteachError, quote_name

TOLERANCE = 0.01  # by which Ultralytics lets a coordinate exceed the range 0 to 1
MIN_POSE_SHARE = 0.9
POSE_HINT = "for keypoints, give `kpt_shape` in a data.yaml"

_LINE = re.compile(r"[ \t]*\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s*")
_FIRST_TOKEN = re.compile(r"[^\s\ufeff]+")


class Line(NamedTuple):
    code: int
    values: list[float]
    location: str  # for messages


def has_label_line(text: str) -> bool:
    return any(map(_LINE.fullmatch, text.splitlines()))


def parse_lines(text: str, path: DataPath) -> list[Line]:
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            location = f"line {number} of {path}"
            try:
                code, *values = map(float, line.split())
            except ValueError:
                code, values = -1.0, []
            if code < 0 or not code.is_integer() or len(values) < 4:
                raise CoteachError(
                    f"{location} is not a class id and a box: {quote_name(line[:60])}"
                )
            lines.append(Line(int(code), values, location))
    return lines


def parse_edges(line: Line, keypoint_value_count: int) -> tuple[list[float], str]:
    """Return the box's edges, and the reason if it cannot be used."""
    values, count = line.values, len(line.values)
    # One more value after a box is a confidence or a track id.
    if count - 4 in (0, 1, keypoint_value_count, keypoint_value_count + 1):
        x, y, width, height = values = values[:4]
        edges = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif keypoint_value_count:
        raise CoteachError(
            f"{line.location} has {count + 1} columns, but `kpt_shape` requires "
            f"{keypoint_value_count + 5}"
        )
    elif count % 2 or (count % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}):
        raise CoteachError(
            f"the {count} values in {line.location} are neither a box nor a polygon; "
            f"remove any confidence column, or {POSE_HINT}"
        )
    else:
        edges = compute_bounds(values)
    is_normalised = all(-TOLERANCE <= value <= 1 + TOLERANCE for value in values)
    return edges, "" if is_normalised else "its coordinates are not fractions from 0 to 1"


def check_not_keypoints(lines: Sequence[Line]) -> None:
    """Without a YAML file, nothing declares whether long lines are polygons or keypoints."""
    lines = [line for line in lines if len(line.values) > 5]
    if len({len(line.values) for line in lines}) != 1:
        return
    for stride in (2, 3):
        if sum(_is_pose(line.values, stride) for line in lines) >= MIN_POSE_SHARE * len(lines):
            raise CoteachError(
                f"{lines[0].location} may be a polygon or a box with keypoints; {POSE_HINT}, "
                "and for polygons, add a data.yaml without it"
            )


def _is_pose(values: Sequence[float], stride: int) -> bool:
    """Return whether the values are a box inside the image, and points inside that box."""
    x, y, width, height, *rest = values
    points = zip(rest[0::stride], rest[1::stride], strict=False)
    return (
        len(rest) % stride == 0
        and max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + TOLERANCE
        and all(
            max(abs(a - x) - width / 2, abs(b - y) - height / 2) <= TOLERANCE
            for a, b in points
            if a or b  # An unlabelled keypoint is at the origin.
        )
    )


def rewrite_file(path: DataPath, classes: Mapping[int, str], labels: Mapping[int, str]) -> bytes:
    lines = path.read_bytes().decode().splitlines(keepends=True)
    numbers = [number for number, line in enumerate(lines) if _FIRST_TOKEN.search(line)]
    codes = {name: str(code) for code, name in classes.items()}
    for index, label in labels.items():
        if label and (classes or not label.isdecimal()):
            label = find_class_code(codes, label, path)
        line = lines[numbers[index]]
        lines[numbers[index]] = _FIRST_TOKEN.sub(label, line, count=1) if label else ""
    return "".join(lines).encode()
