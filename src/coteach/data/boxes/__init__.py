"""Detection data, in which each box is a sample and the boxes of one image are a group."""

from collections import Counter
from collections.abc import Iterator

from coteach.data.boxes import coco, cvat, voc, yolo
from coteach.data.boxes.base import AnnotationFile
from coteach.data.boxes.regions import compute_regions
from coteach.data.groups import find_roboflow_name
from coteach.data.listing import Listing, ReadOptions, Row, Rows, check_row_count
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath
from coteach.data.walk import Tree
from coteach.errors import FILE_NOT_FOUND

LAYOUTS = COCO, CVAT, VOC, YOLO = "COCO boxes", "CVAT boxes", "Pascal VOC boxes", "YOLO boxes"
_READERS = {
    COCO: coco.read_files,
    CVAT: cvat.read_files,
    VOC: voc.read_files,
    YOLO: yolo.read_files,
}
_LAYOUT_BY_SUFFIX = {".json": COCO, ".xml": CVAT, ".yaml": YOLO, ".yml": YOLO}


def read_listing(path: DataPath, options: ReadOptions) -> Listing | None:
    """Read a COCO file, a CVAT file with boxes, or a YOLO configuration."""
    if not (layout := _LAYOUT_BY_SUFFIX.get(path.suffix.lower())) or not path.is_file():
        return None
    return _build_listing(path, layout, read_files(path, layout, options, None), options)


def read_directory(path: DataPath, options: ReadOptions, tree: Tree) -> Iterator[Listing]:
    """Yield a listing for each format in which the directory has boxes."""
    for layout in LAYOUTS:
        files = read_files(path, layout, options, tree)
        if listing := _build_listing(path, layout, files, options):
            yield listing


def read_files(
    path: DataPath, layout: str, options: ReadOptions, tree: Tree | None
) -> list[AnnotationFile]:
    """`tree` is that of the directory `path`, or None if `path` is a file."""
    return _READERS[layout](path, options, tree)


def name_boxes(files: list[AnnotationFile]) -> Iterator[tuple[AnnotationFile, int, str]]:
    """Yield each box's file, its index in that file, and its name, `IMAGE#boxN`."""
    counts = Counter[str]()
    for file in files:
        for index, box in enumerate(file.boxes):
            counts[box.image] += 1
            yield file, index, f"{box.image}#box{counts[box.image]}"


def _build_listing(
    path: DataPath, layout: str, files: list[AnnotationFile], options: ReadOptions
) -> Listing | None:
    if not (boxes := [box for file in files for box in file.boxes]):
        return None
    check_row_count(len(boxes), path)
    regions = compute_regions(boxes, options.box_orientation)

    def iterate_rows() -> Iterator[Row]:
        for box, region, (file, _, name) in zip(boxes, regions, name_boxes(files), strict=True):
            problem = box.problem or region.problem or ("" if box.path else FILE_NOT_FOUND)
            problem = problem or ("" if region.box else "an empty box")
            group = find_roboflow_name(box.image) or box.image
            yield Row(name, Source(box.path, box=region.box), box.label, file.split, group, problem)

    return Listing(layout, path, Rows.collect(iterate_rows()), files[0].classes)
