"""The images and tags of "CVAT for images"."""

from typing import NamedTuple
from xml.etree import ElementTree

from coteach.data.sources.paths import DataPath
from coteach.data.splits import find_split
from coteach.data.tables.base import Table
from coteach.data.tables.text import build_record_table, parse_xml
from coteach.errors import CoteachError


class CvatImage(NamedTuple):
    element: ElementTree.Element
    name: str
    split: str


def list_images(path: DataPath, root: ElementTree.Element) -> list[CvatImage]:
    """A project's export has its images in `images/SUBSET`, and subsets may repeat a name."""
    if root.find("track") is not None:
        raise CoteachError(f'{path} has video tracks; export it as "CVAT for images"')
    elements = root.findall("image")
    prefixes = {
        subset: f"images/{subset}/"
        for subset in {element.get("subset") for element in elements}
        if subset and (path.parent / "images" / subset).is_dir()
    }
    task_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    return [
        CvatImage(
            element,
            prefixes.get(element.get("subset", ""), "") + element.get("name", ""),
            find_split(element.get("subset", task_subset)) or "train",
        )
        for element in elements
    ]


def read_cvat(path: DataPath) -> Table:
    """Return a row for each image, with its tags as the label."""
    images = list_images(path, root := parse_xml(path))
    if root.find("image/tag") is None:
        raise CoteachError(
            f"{path} has no CVAT tags or boxes; for Pascal VOC, pass the data set's directory"
        )
    has_splits = len({image.split for image in images}) > 1
    rows = (
        {
            "image": name,
            "label": list(dict.fromkeys(tag.get("label") for tag in element.findall("tag"))),
            **({"split": split} if has_splits else {}),
            **{key: value for key, value in element.attrib.items() if key != "name"},
            **{f"attribute.{a.get('name')}": a.text for a in element.iterfind("tag/attribute")},
        }
        for element, name, split in images
    )
    return build_record_table(path, rows)
