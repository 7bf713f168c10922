"""The paths in a relabelled YOLO set. One that named the original would select its old labels."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from coteach.data.boxes import yolo
from coteach.data.boxes.base import AnnotationFile
from coteach.data.boxes.yolo_config import (
    Configuration,
    find_configuration,
    list_images,
    read_image_list,
    resolve_path,
)
from coteach.data.sources.paths import DataPath, get_relative_name, is_inside
from coteach.data.tables.text import read_text
from coteach.data.walk import Tree
from coteach.data.writers.mirror import Mirror, walk_files

_PATH_FILE_SUFFIXES = {".txt", ".yaml", ".yml", ".data"}
_PLAIN_SCALAR = re.compile(r"[\w./][\w./-]*")


def plan_yolo_mirror(
    path: DataPath,
    tree: Tree | None,
    files: Sequence[AnnotationFile],
    contents: dict[DataPath, bytes],
    out: Path,
) -> Mirror:
    configuration = find_configuration(path, tree)
    mirror = Mirror(root := yolo.get_root(path, configuration), contents)
    label_paths = {file.path for file in files}
    # Darknet's files and other YAML files may have absolute paths too.
    pattern = re.compile(re.escape(os.fsencode(str(root))) + rb"""(?=[/\\\s"']|\Z)""")
    for _, paths in walk_files(root):
        for other in paths:
            if other.suffix in _PATH_FILE_SUFFIXES and other not in label_paths and other.is_file():
                contents[other] = pattern.sub(lambda _: os.fsencode(out), other.read_bytes())
    lists = (
        [e.path for e in configuration.entries if e.path and e.is_list()] if configuration else []
    )
    if configuration:
        for item in (*list_images(configuration), *lists):
            if not is_inside(item, root):
                mirror.external_files[item] = mirror.get_target(item)
        if not is_inside(configuration.path, root):
            mirror.external_files[configuration.path] = Path(configuration.path.name)
        contents[configuration.path] = _rewrite_configuration(configuration, mirror, out)
        contents |= {p: _rewrite_image_list(p, configuration.root, mirror, out) for p in lists}
    for file in files:
        if file.boxes and not is_inside(file.path, root):
            directory = mirror.get_target(resolve_path(root, file.boxes[0].image)).parent
            label_directory = yolo.list_label_directories(directory)[0]
            mirror.external_files[file.path] = Path(str(label_directory), file.path.name)
    return mirror


def _format_path(text: str, target: Path, base: Path) -> str:
    """Return a path to `target` from `base`: `text` if it is one, and absolute if `text` is."""
    if os.path.isabs(text):
        return str(target)
    return (
        text
        if resolve_path(base, text) == resolve_path(target, ".")
        else get_relative_name(target, base)
    )


def _rewrite_image_list(path: DataPath, root: DataPath, mirror: Mirror, out: Path) -> bytes:
    base, lines = (out / mirror.get_target(path)).parent, []
    originals = read_text(path, "utf-8-sig").splitlines(keepends=True)
    for original, (line, image) in zip(originals, read_image_list(path, root), strict=True):
        if image:
            text = _format_path(line.strip(), out / mirror.get_target(image), base)
            # Without `./`, Ultralytics would start at its working directory.
            text = text if os.path.isabs(text) or text.startswith("./") else f"./{text}"
            original = text + original.removeprefix(line)
        lines.append(original)
    return os.fsencode("".join(lines))


def _rewrite_configuration(configuration: Configuration, mirror: Mirror, out: Path) -> bytes:
    text = read_text(configuration.path, "utf-8-sig")
    base = (out / mirror.get_target(configuration.path)).parent
    values: dict[tuple[int, int], str] = {}
    if configuration.root_spans:
        key_start, start, stop = configuration.root_spans
        root = out / mirror.get_target(configuration.root)
        line = re.compile(r"(?m)^path:.*\n?").match(text, key_start)
        if root == base and line and line.end() >= stop:  # The default, which survives a move.
            values[line.span()] = ""
        else:
            base, values[start, stop] = root, str(root)
    for entry in configuration.entries:
        if entry.path:
            value = _format_path(entry.text, out / mirror.get_target(entry.path), base)
            if value != entry.text:
                values[entry.span] = value
    for (start, stop), value in sorted(values.items(), reverse=True):
        is_plain = not value or _PLAIN_SCALAR.fullmatch(value)
        scalar = value if is_plain else json.dumps(value, ensure_ascii=False)
        text = text[:start] + scalar + text[stop:]
    return os.fsencode(text)
