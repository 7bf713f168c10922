"""YOLO: one text file for an image, with a line for each box or polygon."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    ImageFinder,
    find_class_code,
    find_path_split,
    format_region,
)
from coteach.data.listing import escape_file_name
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, split_components
from coteach.data.tables.text import read_text
from coteach.errors import CoteachError, summarise_error
from coteach.urls import is_url

_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.\deE]+){4,}\s*")
_CLASS_TOKEN = re.compile(rb"\d+(\.0*)?")


class Configuration(NamedTuple):
    root: DataPath
    path: DataPath | None = None
    content: Mapping[str, Any] = {}

    def read_classes(self) -> dict[int, str]:
        """The names by number, if there are any."""
        if (names := self.content.get("names")) is not None:
            items = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(code): str(name) for code, name in items}
        for path in [*self.root.glob("**/classes.txt"), *self.root.glob("**/*.names")]:
            return dict(
                enumerate(map(str.strip, read_text(path, "utf-8-sig").strip().splitlines()))
            )
        return {}

    def read_splits(self) -> dict[DataPath, str]:
        """By image or directory. One that is named for several splits is trained on."""
        splits: dict[DataPath, str] = {}
        for split in ("test", "val", "train"):
            entries = self.content.get(split) or []
            for entry in [entries] if isinstance(entries, str) else entries:
                if (path := self.root / str(entry)).suffix == ".txt" and path.is_file():
                    lines = filter(None, map(str.strip, read_text(path, "utf-8-sig").splitlines()))
                    splits |= {_normalise(path.parent / line): split for line in lines}
                else:
                    splits[_normalise(path)] = split
        return splits


def _normalise(path: DataPath) -> DataPath:
    return Path(os.path.normpath(path)) if isinstance(path, Path) else path


def read_configuration(path: DataPath) -> Configuration:
    """`path` is a YAML file, or a directory that may hold one."""
    import yaml

    found = [path] if path.is_file() else [*path.glob("*.y*ml"), *path.glob("*/*.y*ml")]
    for candidate in sorted(
        found, key=lambda p: (len(split_components(p)), p.stem != "data", p.name)
    ):
        try:  # Every scalar stays text, or the class `no` would become False.
            content = yaml.load(read_text(candidate, "utf-8-sig"), yaml.BaseLoader)
            if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
                declared = candidate.parent / str(content.get("path", ""))
                root = path if path.is_dir() else declared if declared.is_dir() else path.parent
                configuration = Configuration(_normalise(root), candidate, content)
                configuration.read_classes()
                return configuration
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise CoteachError(f"cannot read {candidate}: {summarise_error(error)}") from error
    if path.is_file():
        raise CoteachError(f"{path} has no class names, so it is no YOLO configuration")
    return Configuration(path)


def read_files(
    configuration: Configuration, images: Sequence[str], tables: Sequence[str]
) -> list[AnnotationFile]:
    root, finder = configuration.root, ImageFinder(images)
    pairs = [
        (name, image)
        for name in tables
        if name.endswith(".txt") and (image := finder.find_image(name))
    ]
    texts = {name: read_text(root / name, "utf-8-sig") for name, _ in pairs[:20]}
    if not any(_LINE.fullmatch(line) for text in texts.values() for line in text.splitlines()):
        return []
    classes, splits, files = configuration.read_classes(), configuration.read_splits(), []
    has_keypoints = "kpt_shape" in configuration.content
    contents = map_requests(
        lambda pair: read_text(root / pair[0], "utf-8-sig"), pairs, is_url(str(root))
    )
    for (name, image), content in zip(pairs, contents, strict=True):
        path, boxes = root / name, []
        for line in filter(str.strip, content.splitlines()):
            label, region = _parse_line(line, classes, has_keypoints, path)
            boxes.append(Box(escape_file_name(image), str(root / image), label, region))
        declared = filter(None, map(splits.get, (root / image, *(root / image).parents)))
        split = next(declared, find_path_split(str(PurePosixPath(image).parent)))
        rewrite = functools.partial(_rewrite_file, path, classes)
        files.append(AnnotationFile(path, split, boxes, list(classes.values()), rewrite))
    return files


def _parse_line(
    line: str, classes: dict[int, str], has_keypoints: bool, path: DataPath
) -> tuple[str, str]:
    try:
        code, *values = map(float, line.split())
        label = classes[int(code)] if classes else str(int(code))
        if len(values) > 5 and not has_keypoints:  # a polygon
            xs, ys = values[0::2], values[1::2]
            return label, format_region([min(xs), min(ys), max(xs), max(ys)])
        x, y, width, height = values[:4]
    except (ValueError, KeyError, OverflowError) as error:
        raise CoteachError(
            f"{path} has a line that is no box of a known class: {line[:60]!r}"
        ) from error
    return label, format_region([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def _rewrite_file(path: DataPath, classes: dict[int, str], labels: Mapping[int, str]) -> bytes:
    lines = path.read_bytes().splitlines(keepends=True)
    numbers = [number for number, line in enumerate(lines) if _CLASS_TOKEN.search(line)]
    codes = {name: str(code) for code, name in classes.items()}
    for index, label in labels.items():
        if label and (classes or not label.isdecimal()):
            label = find_class_code(codes, label, path)
        line = lines[numbers[index]]
        lines[numbers[index]] = _CLASS_TOKEN.sub(label.encode(), line, 1) if label else b""
    return b"".join(lines)
