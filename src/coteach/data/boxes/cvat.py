"""CVAT for images: one XML file for all subsets. A file with tags is a table instead."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

from coteach.data.boxes.base import AnnotationFile, Box, compute_bounds, find_class_code, get_stem
from coteach.data.boxes.xml_spans import iterate_spans, replace_spans
from coteach.data.listing import ReadOptions, escape_file_name
from coteach.data.locate import locate_files
from coteach.data.sources.paths import DataPath, get_relative_name, join_path
from coteach.data.tables.cvat import list_images
from coteach.data.tables.text import parse_xml
from coteach.data.walk import Tree
from coteach.errors import CoteachError, quote_name

_ATTRIBUTE = re.compile(rb"""([\w:.-]+)\s*=\s*("[^"]*"|'[^']*')""")


def find_export(root: DataPath, tree: Tree) -> DataPath | None:
    """Return the directory's `annotations.xml`, if CVAT wrote it."""
    names = [n for n in tree.annotations if n.endswith(".xml") and get_stem(n) == "annotations"]
    paths = [p for name in names if parse_xml(p := join_path(root, name)).tag == "annotations"]
    if len(paths) > 1:
        raise CoteachError(f"{paths[0]} and {paths[1]} are separate CVAT exports; pass one of them")
    return paths[0] if paths else None


def read_files(path: DataPath, options: ReadOptions, tree: Tree | None) -> list[AnnotationFile]:
    """Return an `AnnotationFile` for each split of the export."""
    root = path if tree else path.parent
    if not (export := find_export(root, tree) if tree else path):
        return []
    content = parse_xml(export)
    if content.tag != "annotations" or content.find("image/tag") is not None:
        return []
    images = list_images(export, content)
    classes = list(dict.fromkeys(e.text or "" for e in content.iterfind("meta//labels/label/name")))
    directory = options.image_directory
    boxes: dict[str, list[Box]] = defaultdict(list)
    shape_indices: dict[str, list[int]] = defaultdict(list)
    located = {
        split: locate_files(
            {image.name for image in images if image.split == split},
            (directory or export.parent).absolute(),
            split,
            not directory,
        )
        for split in {image.split for image in images}
    }
    shapes = ((image, shape) for image in images for shape in image.element)
    for index, (image, shape) in enumerate(shapes):
        matches, label = located[image.split].get(image.name, []), shape.get("label", "")
        if classes and label not in classes:
            raise CoteachError(
                f"{export} gives {quote_name(image.name)} the undefined label {quote_name(label)}"
            )
        image_path = matches[0] if len(matches) == 1 else ""
        try:
            size = [float(image.element.get(key) or 0) for key in ("width", "height")]
            edges = _parse_edges(shape)
        except (KeyError, ValueError) as error:
            raise CoteachError(
                f"a {shape.tag} of {quote_name(image.name)} in {export} has invalid coordinates"
            ) from error
        name = escape_file_name(get_relative_name(image_path, root)) if image_path else image.name
        problem = "" if edges else f"the CVAT shape {quote_name(shape.tag)} is not supported"
        boxes[image.split].append(Box(name, image_path, label, edges or [0] * 4, size, problem))
        shape_indices[image.split].append(index)
    rewrite = functools.partial(_rewrite_file, export, classes)
    return [
        AnnotationFile(export, split, boxes[split], classes, rewrite, shape_indices[split])
        for split in boxes
    ]


def _parse_edges(shape: ElementTree.Element) -> list[float]:
    """Return the edges of the axis-aligned bounding box, or none for an unsupported shape."""
    if shape.tag == "polygon":
        return compute_bounds(list(map(float, re.split("[,;]", shape.attrib["points"]))))
    if shape.tag != "box":
        return []
    left, top, right, bottom = (float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    angle = math.radians(float(shape.get("rotation") or 0))  # about the centre
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), right - left, bottom - top
    dx, dy = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
    return [left - dx, top - dy, right + dx, bottom + dy]


def _rewrite_file(path: DataPath, classes: list[str], labels: Mapping[int, str]) -> bytes:
    content, replacements = path.read_bytes(), []
    shapes = [s for s in iterate_spans(content) if len(s.tags) == 2 and s.tags[0] == "image"]
    for index, label in labels.items():
        _, start, content_start, stop = shapes[index]
        if not label:
            replacements.append((start, stop, b""))
            continue
        label = find_class_code({name: name for name in classes}, label, path) if classes else label
        value = quoteattr(label).encode("ascii", "xmlcharrefreplace")
        replacements += [
            (*match.span(2), value)
            for match in _ATTRIBUTE.finditer(content, start, content_start)
            if match[1] == b"label"
        ]
    return replace_spans(content, replacements)
