"""Detection data rewritten in its own format, with only the classes of boxes changed."""

from collections import defaultdict
from pathlib import Path

from coteach.data import boxes
from coteach.data.listing import Listing, ReadOptions
from coteach.data.readers.download import add_data_archives
from coteach.data.sources.paths import DataPath, is_inside, join_path
from coteach.data.walk import walk_directory
from coteach.data.writers.changes import Changes
from coteach.data.writers.directories import stage_directory
from coteach.data.writers.mirror import Mirror
from coteach.data.writers.yolo import plan_yolo_mirror
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file


def write_boxes(
    listing: Listing, options: ReadOptions, changes: Changes, out: Path, copy: bool
) -> None:
    path = listing.path
    tree = add_data_archives(path, walk_directory(path)) if path.is_dir() else None
    files, log = boxes.read_files(path, listing.layout, options, tree), list[list[str]]()
    labels: dict[DataPath, dict[int, str]] = defaultdict(dict)
    for file, index, name in boxes.name_boxes(files):
        if change := changes.get(name):
            original_label = file.boxes[index].label
            log.append(
                [name if change.label else "", name, original_label, change.label, change.source]
            )
            if change.label != original_label:
                labels[file.path][file.indices[index] if file.indices else index] = change.label
    contents = {file.path: file.rewrite(labels[file.path]) for file in files if file.path in labels}
    if not tree and listing.layout != boxes.YOLO:
        if out.suffix.lower() != (suffix := path.suffix.lower()):
            raise CoteachError(
                f"the data is a {listing.layout.split()[0]} file, "
                f"so {format_parameter('out')} must end in {suffix}"
            )
        return write_file(out, contents.get(path) or path.read_bytes())
    mirror = Mirror(path, contents)
    if listing.layout == boxes.YOLO:
        mirror = plan_yolo_mirror(path, tree, files, contents, out.absolute())
    if is_inside(out.resolve(), mirror.root.resolve()):
        raise CoteachError(f"{format_parameter('out', str(out))} would write into the data")
    # An archive that holds annotations becomes a directory of the same name.
    names = tree.archives if tree else []
    archives = [n for n in names if any(is_inside(f.path, join_path(path, n)) for f in files)]
    with stage_directory(out, log) as staging:
        mirror.write_files(staging, archives, copy)
    return None
