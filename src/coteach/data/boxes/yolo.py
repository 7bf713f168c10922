"""YOLO: one text file for each image, paired with it by Ultralytics' rule."""

import functools
import itertools
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from coteach.data.boxes import yolo_lines
from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    build_mapping,
    check_distinct_names,
    find_path_split,
    get_stem,
    select_probes,
)
from coteach.data.boxes.yolo_config import (
    Configuration,
    find_configuration,
    list_images,
    read_image_list,
    resolve_path,
)
from coteach.data.listing import ReadOptions, escape_file_name
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, get_relative_name, join_path, split_components
from coteach.data.splits import SPLITS
from coteach.data.tables.text import read_text
from coteach.data.walk import Tree, list_entries, walk_directory
from coteach.errors import CoteachError, format_parameter, quote_name
from coteach.urls import is_url

CLASS_FILE = "classes.txt"
_IMAGE_DIRECTORY = re.compile(r"(?i)images|JPEGImages")  # The second is Darknet's.


def read_files(path: DataPath, options: ReadOptions, tree: Tree | None) -> list[AnnotationFile]:
    if tree and not (example := _find_label_file(path, tree)):
        return []
    configuration = find_configuration(path, tree)
    root = get_root(path, configuration)
    splits = list_images(configuration) if configuration else _read_darknet_lists(root)
    if "train" not in splits.values():
        tree = tree or walk_directory(root)
        splits = {
            join_path(root, name): find_path_split(posixpath.dirname(name))
            for name in tree.list_usable_images()
        } | splits
    if not (images := _pair_label_files(splits)):
        raise CoteachError(
            f"no image of {path} has a YOLO label file; that of images/NAME.jpg is "
            "labels/NAME.txt, or NAME.txt beside the image"
            + (
                f", not {example}. For class directories, set {format_parameter('class_depth')}"
                if path.is_dir()
                else ""
            )
        )
    texts = map_requests(lambda p: read_text(p, "utf-8-sig"), images, is_url(str(root)))
    lines = {p: yolo_lines.parse_lines(text, p) for p, text in zip(images, texts, strict=True)}
    all_lines = list(itertools.chain.from_iterable(lines.values()))
    classes, origin = _read_classes(root, images, configuration, tree, options.encoding)
    if undefined := next((line for line in all_lines if origin and line.code not in classes), None):
        raise CoteachError(
            f"{undefined.location} has the class id {undefined.code}, which is not in {origin}"
        )
    used_codes = sorted({line.code for line in all_lines} & classes.keys())
    check_distinct_names(((code, classes[code]) for code in used_codes), origin)
    value_count = configuration.keypoint_value_count if configuration else 0
    files, class_names = [], list(classes.values())
    for label_path, image in images.items():
        name, boxes = escape_file_name(get_relative_name(image, root)), []
        for line in lines[label_path]:
            edges, problem = yolo_lines.parse_edges(line, value_count)
            label = classes.get(line.code, str(line.code))
            boxes.append(Box(name, str(image), label, edges, None, problem))
        rewrite = functools.partial(yolo_lines.rewrite_file, label_path, classes)
        files.append(AnnotationFile(label_path, splits[image], boxes, class_names, rewrite))
    if not configuration:
        yolo_lines.check_not_keypoints(all_lines)
    return files


def get_root(path: DataPath, configuration: Configuration | None) -> DataPath:
    """Return the directory that the names of images are relative to."""
    return configuration.root if configuration and not path.is_dir() else resolve_path(path, ".")


def _read_darknet_lists(root: DataPath) -> dict[DataPath, str]:
    """Return the held-out images of lists such as `valid.txt`, for a set without a YAML file."""
    return {
        image: split
        for entry in list_entries(root)
        if (split := SPLITS.get(entry.name.lower().removesuffix(".txt"), "train")) != "train"
        and not entry.is_dir()
        for _, image in read_image_list(root / entry.name, root)
        if image
    }


def _find_label_file(root: DataPath, tree: Tree) -> str:
    """Return a text file that has an image's stem and YOLO's lines, or an empty string."""
    stems = set(map(get_stem, tree.images))
    names = [name for name in tree.tables if name.endswith(".txt") and get_stem(name) in stems]
    is_declared = any(name.endswith((".yaml", ".yml", ".names")) for name in tree.annotations)
    for name in names if is_declared else select_probes(names):
        if yolo_lines.has_label_line(
            join_path(root, name).read_bytes().decode("utf-8-sig", "replace")
        ):
            return name
    return ""


def list_label_directories(directory: DataPath) -> list[DataPath]:
    """Return the candidates in order: the last `images` replaced by `labels`, or `directory`."""
    for ancestor in (directory, *directory.parents):
        if _IMAGE_DIRECTORY.fullmatch(ancestor.name):
            relative = get_relative_name(directory, ancestor)
            return [
                *(ancestor.parent / name / relative for name in ("labels", "Labels")),
                directory,
            ]
    return [directory]


def _pair_label_files(images: Collection[DataPath]) -> dict[DataPath, DataPath]:
    """Return the image of each label file, sorted. An image without one has no boxes."""

    @functools.cache
    def list_label_files(directory: DataPath) -> dict[str, DataPath]:
        # Ultralytics follows a link to a directory that has no labels of its own.
        for candidate in map(list_label_directories, (directory, directory.resolve())):
            for found in (path for path in candidate if path.is_dir()):
                names = [e.name for e in list_entries(found) if e.name.endswith(".txt")]
                if names := [name for name in names if name != CLASS_FILE]:
                    return {get_stem(name): found / name for name in names}
        return {}

    pairs = ((list_label_files(image.parent).get(get_stem(image.name)), image) for image in images)
    return build_mapping(
        sorted(((path, image) for path, image in pairs if path), key=lambda pair: str(pair[0])),
        lambda path, first, second: f"{path} is the label file of both {first} and {second}",
    )


def _read_classes(
    root: DataPath,
    label_paths: Collection[DataPath],
    configuration: Configuration | None,
    tree: Tree | None,
    encoding: str,
) -> tuple[dict[int, str], DataPath | None]:
    """Return the names by class id and the file that defines them, if there is one."""
    directories = {root}
    for directory in {path.parent for path in label_paths}:
        depth = len(split_components(directory)) - len(split_components(root))
        directories |= {directory, *list(directory.parents)[: max(depth, 0)]}
    paths = [
        directory / entry.name
        for directory in sorted(directories, key=split_components)
        for entry in list_entries(directory)
        if _is_class_file(entry.name)
    ]
    if not paths and tree and not configuration:
        paths = [join_path(root, n) for n in (*tree.tables, *tree.annotations) if _is_class_file(n)]
    lists = {
        path: dict(enumerate(map(str.strip, read_text(path, encoding).strip().splitlines())))
        for path in paths
    }
    if configuration and configuration.names:
        for path, names in lists.items():  # It may rename a class, but not renumber it.
            codes = {name: code for code, name in configuration.names.items()}
            moved = {code: name for code, name in names.items() if codes.get(name, code) != code}
            _check_same_names(configuration.path, configuration.names, path, moved)
        return configuration.names, configuration.path
    if not lists:
        numbers = range(configuration.class_count if configuration else 0)
        return {code: str(code) for code in numbers}, configuration.path if configuration else None
    longest = max(lists, key=lambda path: len(lists[path]))  # LabelImg appends new classes.
    for path, names in lists.items():
        _check_same_names(longest, lists[longest], path, names)
    return lists[longest], longest


def _is_class_file(name: str) -> bool:
    return Path(name).name == CLASS_FILE or (name.endswith(".names") and not name.startswith("."))


def _check_same_names(
    path: DataPath, names: Mapping[int, str], other_path: DataPath, other_names: Mapping[int, str]
) -> None:
    for code, name in other_names.items():
        if names.get(code, name) != name:
            raise CoteachError(
                f"the class id {code} is {quote_name(names[code])} in {path} but "
                f"{quote_name(name)} in {other_path}"
            )
