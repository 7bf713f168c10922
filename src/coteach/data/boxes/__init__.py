"""Detection data, in which each box is a sample and the boxes of one image are a group."""

from collections import Counter
from collections.abc import Iterator

from coteach.data.boxes import coco, voc, yolo
from coteach.data.boxes.base import AnnotationFile
from coteach.data.groups import find_roboflow_name
from coteach.data.listing import Listing, ReadOptions, Row, Rows, check_row_count
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath
from coteach.data.walk import Tree, walk_directory

LAYOUTS = COCO, VOC, YOLO = "COCO boxes", "Pascal VOC boxes", "YOLO boxes"
MIN_ANNOTATED_SHARE = 0.6  # of a directory's images. Fewer may be extras of a classification set.


def read_listing(path: DataPath, options: ReadOptions, tree: Tree | None = None) -> Listing | None:
    """A COCO file; a YOLO `data.yaml`; or with its `tree`, a directory in any of the formats."""
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return _build_listing(path, YOLO, read_files(path, YOLO, options))
    if path.suffix.lower() == ".json" and path.is_file():
        return _build_listing(path, COCO, read_files(path, COCO, options))
    if tree is None:
        return None
    min_count = MIN_ANNOTATED_SHARE * (len(tree.images) - len(tree.problems))
    for layout in LAYOUTS:
        if files := read_files(path, layout, options, tree):
            is_declared = layout == COCO or (layout == YOLO and bool(files[0].classes))
            if is_declared or len(files) > min_count:
                return _build_listing(path, layout, files)
    return None


def read_files(
    path: DataPath, layout: str, options: ReadOptions, tree: Tree | None = None
) -> list[AnnotationFile]:
    if layout == COCO:
        return coco.read_files(path, options)
    configuration = yolo.read_configuration(path) if layout == YOLO else None
    tree = tree or walk_directory(configuration.root if configuration else path)
    images = [name for name in tree.images if name not in tree.problems]
    return (
        yolo.read_files(configuration, images, tree.tables)
        if configuration
        else voc.read_files(path, images)
    )


def name_boxes(files: list[AnnotationFile]) -> Iterator[tuple[AnnotationFile, int, str]]:
    """Each box's file, its index there, and its name: its image's, and its number in that image."""
    counts = Counter[str]()
    for file in files:
        for index, box in enumerate(file.boxes):
            counts[box.image] += 1
            yield file, index, f"{box.image}#box{counts[box.image]}"


def _build_listing(path: DataPath, layout: str, files: list[AnnotationFile]) -> Listing | None:
    def build_row(file: AnnotationFile, index: int, name: str) -> Row:
        image, image_path, label, region, problem = file.boxes[index]
        problem = problem or (
            "file not found" if not image_path else "" if region else "an empty box"
        )
        group = find_roboflow_name(image) or image
        return Row(name, Source(image_path, box=region), label, file.split, group, problem)

    if not (rows := Rows.collect(build_row(*item) for item in name_boxes(files))):
        return None
    check_row_count(len(rows), path)
    return Listing(layout, path, rows, files[0].classes)
