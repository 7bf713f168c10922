"""COCO: one JSON file for a split."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    complete_size,
    find_class_code,
    find_path_split,
    format_region,
)
from coteach.data.listing import ReadOptions, escape_file_name
from coteach.data.locate import locate_files
from coteach.data.sources.paths import DataPath, get_relative_name, split_components
from coteach.data.tables.text import parse_json, read_text
from coteach.errors import CoteachError, summarise_error

_OTHER_TASKS = ("caption", "keypoint", "panoptic", "stuff")


def read_files(root: DataPath, options: ReadOptions) -> list[AnnotationFile]:
    """`root` is one file, or a directory."""
    if root.is_file():
        paths, root = [root], root.parent
    else:
        found = sorted([*root.glob("*.json"), *root.glob("*/*.json")], key=split_components)
        paths = [path for path in found if not any(word in path.name for word in _OTHER_TASKS)]
    files = []
    for path in paths:
        if '"bbox"' in (text := read_text(path, options.encoding)) and '"categories"' in text:
            try:
                files.append(_parse_file(path, parse_json(path, text), root, options))
            except CoteachError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise CoteachError(f"{path} is not valid COCO: {summarise_error(error)}") from error
    return files


def _parse_file(
    path: DataPath, content: Any, root: DataPath, options: ReadOptions
) -> AnnotationFile:
    split = find_path_split(get_relative_name(path, root))
    images = {image["id"]: image for image in content["images"]}
    classes = {category["id"]: str(category["name"]) for category in content["categories"]}
    base = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    directory = options.image_directory
    cells = {image["file_name"] for image in images.values()}
    located = locate_files(cells, (directory or base).absolute(), split, not directory)
    boxes = []
    for annotation in content["annotations"]:
        image = images[annotation["image_id"]]
        matches = located.get(image["file_name"], [])
        image_path = matches[0] if len(matches) == 1 else ""
        left, top, width, height = map(float, annotation.get("bbox") or [0] * 4)
        size = complete_size(
            [float(image.get(key) or 0) for key in ("width", "height")], image_path
        )
        boxes.append(
            Box(
                escape_file_name(get_relative_name(image_path, root))
                if image_path
                else image["file_name"],
                image_path,
                classes[annotation["category_id"]],
                format_region([left, top, left + width, top + height], size),
                "a crowd, not one object" if annotation.get("iscrowd") else "",
            )
        )

    def rewrite(labels: Mapping[int, str]) -> bytes:
        # Roboflow gives a class's name to its supercategory too, which no box uses.
        usage = Counter(annotation["category_id"] for annotation in content["annotations"])
        codes = {classes[code]: code for code in sorted(classes, key=usage.__getitem__)}
        annotations = [
            annotation | {"category_id": find_class_code(codes, labels[index], path)}
            if index in labels
            else annotation
            for index, annotation in enumerate(content["annotations"])
            if labels.get(index) != ""
        ]
        return json.dumps(content | {"annotations": annotations}).encode()

    return AnnotationFile(path, split, boxes, list(classes.values()), rewrite)
