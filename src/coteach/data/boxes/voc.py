"""Pascal VOC: one XML file for an image."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from xml.etree import ElementTree
from xml.parsers import expat
from xml.sax.saxutils import escape

from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    ImageFinder,
    complete_size,
    find_path_split,
    format_region,
)
from coteach.data.listing import escape_file_name
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, get_relative_name, split_components
from coteach.data.splits import SPLITS
from coteach.data.tables.text import parse_xml
from coteach.data.walk import is_hidden_name
from coteach.errors import CoteachError
from coteach.urls import is_url


def read_files(root: DataPath, images: Sequence[str]) -> list[AnnotationFile]:
    finder, files = ImageFinder(images), []
    splits = {
        (path.parent.parent.parent, stem): split
        for path in root.glob("**/ImageSets/Main/*.txt")
        if (split := SPLITS.get(path.stem.lower()))
        for stem in map(str.strip, path.read_bytes().decode("utf-8-sig", "replace").splitlines())
    }
    found = sorted(root.glob("**/*.xml"), key=split_components)
    names = {path: get_relative_name(path, root) for path in found}
    paths = [path for path in found if not any(map(is_hidden_name, names[path].split("/")))]
    for path, tree in zip(paths, map_requests(parse_xml, paths, is_url(str(root))), strict=True):
        if tree.tag == "annotation":
            image = finder.find_image(name := names[path])
            boxes = _parse_boxes(tree, image or name, str(root / image) if image else "", path)
            split = splits.get((path.parent.parent, path.stem)) or find_path_split(
                str(PurePosixPath(image or name).parent)
            )
            files.append(AnnotationFile(path, split, boxes, [], _Rewriter(path)))
    return files


def _parse_boxes(
    tree: ElementTree.Element, image: str, image_path: str, path: DataPath
) -> list[Box]:
    def read_numbers(parent: ElementTree.Element, tag: str, keys: Sequence[str]) -> list[float]:
        try:
            return [float(parent.findtext(f"{tag}/{key}") or 0) for key in keys]
        except ValueError as error:
            raise CoteachError(f"the {tag} in {path} is not numbers") from error

    size = complete_size(read_numbers(tree, "size", ("width", "height")), image_path)
    return [
        Box(
            escape_file_name(image),
            image_path,
            (item.findtext("name") or "").strip(),
            format_region(read_numbers(item, "bndbox", ("xmin", "ymin", "xmax", "ymax")), size),
        )
        for item in tree.findall("object")
    ]


class _Rewriter:
    """Edits bytes, because writing the tree again would change the file's layout."""

    def __init__(self, path: DataPath) -> None:
        self.path = path

    def __call__(self, labels: Mapping[int, str]) -> bytes:
        content, parser = self.path.read_bytes(), expat.ParserCreate()
        opened: list[tuple[str, int]] = []
        objects: list[tuple[int, int]] = []
        names: dict[int, tuple[int, int]] = {}

        def close_element(tag: str) -> None:
            tags, start = [name for name, _ in opened[1:]], opened.pop()[1]
            is_empty = content[: content.index(b">", start)].endswith(b"/")
            span = start, content.index(b">", start if is_empty else parser.CurrentByteIndex) + 1
            if tags == ["object"]:
                objects.append(span)
            elif tags == ["object", "name"]:
                names.setdefault(len(objects), span)

        parser.StartElementHandler = lambda tag, _: opened.append((tag, parser.CurrentByteIndex))
        parser.EndElementHandler = close_element
        parser.Parse(content, True)
        for index, label in sorted(labels.items(), reverse=True):
            after_tag = content.index(b">", objects[index][0]) + 1
            start, stop = names.get(index, (after_tag, after_tag)) if label else objects[index]
            element = f"<name>{escape(label)}</name>" if label else ""
            content = (
                content[:start] + element.encode("ascii", "xmlcharrefreplace") + content[stop:]
            )
        return content
