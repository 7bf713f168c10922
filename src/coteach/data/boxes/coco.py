"""COCO: one JSON file for each split."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    build_mapping,
    check_distinct_names,
    find_class_code,
    find_path_split,
    get_stem,
)
from coteach.data.listing import ReadOptions, escape_file_name, normalise_image_name
from coteach.data.locate import UPLOAD_DIRECTORY, Matches, locate_files
from coteach.data.sources.paths import DataPath, get_relative_name, join_path
from coteach.data.tables.text import parse_json, read_text
from coteach.data.walk import Tree
from coteach.errors import CoteachError, quote_name, summarise_error

# COCO publishes these beside `instances_*.json`, for the same images.
_OTHER_TASKS = re.compile(r"caption|keypoint|panoptic|stuff")
# Label Studio writes paths of its server, with the project's id, and exports into `images/`.
_LABEL_STUDIO_PATH = re.compile(r"(?:.*/)?(?:images/+\d+|upload(?:/\d+)?)/+([^/]+)")


def read_files(path: DataPath, options: ReadOptions, tree: Tree | None) -> list[AnnotationFile]:
    root = path if tree else path.parent
    files, categories = [], []
    for file_path in _find_files(root, options, tree) if tree else [path]:
        if not _is_coco(text := read_text(file_path, options.encoding)):
            continue
        try:
            content = parse_json(file_path, text)
            files.append(_parse_file(file_path, content, root, options))
            categories += [(c["id"], str(c["name"]), file_path) for c in content["categories"]]
        except CoteachError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CoteachError(
                f"{file_path} is not valid COCO: {summarise_error(error)}"
            ) from error
    origins = {(code, name): file_path for code, name, file_path in categories}
    build_mapping(
        origins,
        lambda code, first, second: (
            f"the category id {quote_name(code)} is {quote_name(first)} in {origins[code, first]} "
            f"but {quote_name(second)} in {origins[code, second]}"
        ),
    )
    build_mapping(
        (((box.path, file.split), file.path) for file in files for box in file.boxes if box.path),
        lambda key, first, second: f"both {first} and {second} annotate {key[0]}; pass one of them",
    )
    return files


def _is_coco(text: str) -> bool:
    return '"bbox"' in text and '"categories"' in text


def _find_files(root: DataPath, options: ReadOptions, tree: Tree) -> list[DataPath]:
    """Return the COCO files at most one directory down, or else the deeper ones."""
    stems = set(map(get_stem, tree.images))
    names = [
        n for n in tree.annotations if n.lower().endswith(".json") and get_stem(n) not in stems
    ]
    for is_deep, is_other_task in ((False, False), (False, True), (True, False)):
        paths = [
            join_path(root, name)
            for name in sorted(names, key=lambda name: name.split("/"))
            if (name.count("/") > 1) == is_deep
            and bool(_OTHER_TASKS.search(get_stem(name))) == is_other_task
        ]
        if paths := [
            p for p in paths if _is_coco(p.read_bytes().decode(options.encoding, "ignore"))
        ]:
            return paths
    return []


def _locate_images(
    names: Collection[str], path: DataPath, split: str, options: ReadOptions
) -> Matches:
    base = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    base, search_nearby = (options.image_directory or base).absolute(), not options.image_directory
    if located := locate_files(names, base, split, search_nearby):
        return located
    uploads = {
        name: UPLOAD_DIRECTORY + match[1]
        for name in names
        if (match := _LABEL_STUDIO_PATH.fullmatch(normalise_image_name(name)))
    }
    if len(set(uploads.values())) < len(names):
        return {}
    located = locate_files(list(uploads.values()), base, split, search_nearby)
    return {name: located.get(upload, []) for name, upload in uploads.items()}


def _index_records(
    content: Any, section: str, path: DataPath, key: str | None = None
) -> dict[Any, Any]:
    """Return a section's records by id. Records with one id must be equal in `key`, if given."""
    records = content[section]
    first_indices: dict[Any, int] = {}
    for index, record in enumerate(records):
        if "id" in record or key:
            first = first_indices.setdefault(record["id"], index)
            if first != index and (not key or records[first][key] != record[key]):
                raise CoteachError(
                    f"{path} gives the id {quote_name(record['id'])} to both {section}[{first}] "
                    "and "
                    f"{section}[{index}]"
                    + (
                        f" ({quote_name(records[first][key])} and {quote_name(record[key])})"
                        if key
                        else ""
                    )
                )
    return {code: records[index] for code, index in first_indices.items()}


def _find_current_ids(content: Any, images: Mapping[Any, Any], path: DataPath) -> dict[str, Any]:
    """Return the image id of each file name."""
    if isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio":
        # It repeats an image for each of its annotations, newest first.
        return {image["file_name"]: code for code, image in reversed(list(images.items()))}
    return build_mapping(
        ((images[a["image_id"]]["file_name"], a["image_id"]) for a in content["annotations"]),
        lambda name, first, second: (
            f"{path} annotates {quote_name(name)} twice, under the image ids {quote_name(first)} "
            f"and {quote_name(second)}"
        ),
    )


def _parse_file(
    path: DataPath, content: Any, root: DataPath, options: ReadOptions
) -> AnnotationFile:
    split = find_path_split(get_relative_name(path, root))
    images = _index_records(content, "images", path, "file_name")
    categories = _index_records(content, "categories", path, "name")
    classes = {code: str(category["name"]) for code, category in categories.items()}
    _index_records(content, "annotations", path)
    for index, annotation in enumerate(content["annotations"]):
        for key, section in (("image_id", images), ("category_id", classes)):
            if annotation[key] not in section:
                raise CoteachError(
                    f"annotations[{index}] of {path} has the undefined {key} "
                    f"{quote_name(annotation[key])}"
                )
    usage = Counter(annotation["category_id"] for annotation in content["annotations"])
    check_distinct_names(((code, classes[code]) for code in usage), path)
    current_ids = _find_current_ids(content, images, path)
    located = _locate_images({i["file_name"] for i in images.values()}, path, split, options)

    def parse_box(annotation: Any) -> Box:
        image = images[annotation["image_id"]]
        name, problem = image["file_name"], ""
        matches = located.get(name, [])
        if annotation.get("iscrowd") not in (None, 0, "0"):
            problem = "a crowd, not one object"
        elif current_ids[name] != annotation["image_id"]:
            problem = "replaced by a newer annotation"
        elif len(matches) > 1:
            problem = f"could be any of {len(matches)} files"
        image_path = matches[0] if len(matches) == 1 else ""
        left, top, width, height = map(float, annotation.get("bbox") or [0] * 4)
        return Box(
            escape_file_name(get_relative_name(image_path, root)) if image_path else name,
            image_path,
            classes[annotation["category_id"]],
            [left, top, left + width, top + height],
            [float(image.get(key) or 0) for key in ("width", "height")],
            problem,
        )

    def rewrite(labels: Mapping[int, str]) -> bytes:
        # Roboflow gives a class's name to its supercategory too, which no box uses.
        codes = {classes[code]: code for code in sorted(classes, key=usage.__getitem__)}
        annotations = [
            annotation | {"category_id": find_class_code(codes, labels[index], path)}
            if index in labels
            else annotation
            for index, annotation in enumerate(content["annotations"])
            if labels.get(index) != ""
        ]
        return json.dumps(content | {"annotations": annotations}).encode()

    boxes = list(map(parse_box, content["annotations"]))
    return AnnotationFile(path, split, boxes, list(classes.values()), rewrite)
