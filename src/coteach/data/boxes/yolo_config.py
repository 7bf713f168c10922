"""A YOLO data set's YAML file: its class names, and the images of each split."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coteach.data.boxes.base import build_mapping
from coteach.data.sources.paths import DataPath, is_inside, join_path
from coteach.data.tables.header import is_image_name
from coteach.data.tables.text import read_text
from coteach.data.walk import Tree, walk_directory
from coteach.errors import CoteachError, quote_name, summarise_error
from coteach.progress import logger

SPLIT_KEYS = {"test": "test", "validation": "val", "val": "val", "train": "train"}
_NULLS = ("", "~", "null", "Null", "NULL")
_CLASS_KEY = re.compile(r"""(?m)(^|[{,] *)["']?(names|nc)["']? *:""")


class Entry(NamedTuple):
    """A directory, an image or a list of images that the YAML file names for a split."""

    split: str
    text: str
    span: tuple[int, int]  # of `text` in the YAML file
    path: DataPath | None  # None if it does not exist

    def is_list(self) -> bool:
        return bool(self.path and not is_image_name(self.path.name) and self.path.is_file())


class Configuration(NamedTuple):
    path: DataPath
    root: DataPath  # what the entries are relative to
    entries: list[Entry]
    names: dict[int, str]  # empty if it has only `nc`
    class_count: int
    keypoint_value_count: int
    root_spans: tuple[int, int, int] | None  # the start of the key `path`, and its value's span


def find_configuration(path: DataPath, tree: Tree | None) -> Configuration | None:
    """`path` is a YAML file, or a directory with its `tree`."""
    if not tree:
        return _read_configuration(path, None)
    names = [
        name
        for name in tree.annotations
        if name.lower().endswith((".yaml", ".yml"))
        and _CLASS_KEY.search(join_path(path, name).read_bytes().decode("utf-8-sig", "replace"))
        and _has_class_key(join_path(path, name))
    ]
    depth = min((name.count("/") for name in names), default=0)
    found = [_read_configuration(join_path(path, n), path) for n in names if n.count("/") == depth]
    found.sort(key=lambda configuration: configuration.path.stem != "data")
    for other in found[1:]:
        first = found[0]
        is_equal = [e.path for e in first.entries] == [e.path for e in other.entries]
        is_default = first.path.stem == "data" != other.path.stem
        if (first.names, first.root) != (other.names, other.root) or not (is_equal or is_default):
            raise CoteachError(
                f"{first.path} and {other.path} differ in classes or splits; pass one of them"
            )
    return found[0] if found else None


def _has_class_key(path: DataPath) -> bool:
    """A model's YAML file also has `nc`, but no splits."""
    keys = _parse_yaml(path)
    return "names" in keys or {"nc", "train"} <= keys.keys()


def _parse_yaml(path: DataPath) -> dict[str, tuple[Any, Any]]:
    """Return the key node and value node by key. Scalars stay text, so `no` is not False."""
    import yaml

    try:
        node = yaml.compose(read_text(path, "utf-8-sig"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise CoteachError(f"cannot read {path}: {summarise_error(error)}") from error
    pairs = _index_pairs(node, path) if isinstance(node, yaml.MappingNode) else {}
    return {key: pair for key, pair in pairs.items() if pair[1].value not in _NULLS}


def _index_pairs(node: Any, path: DataPath) -> dict[str, tuple[Any, Any]]:
    return build_mapping(
        ((str(key.value), (key, value)) for key, value in node.value),
        lambda key, first, second: (
            f"{path} defines {quote_name(key)} twice, in lines {first[0].start_mark.line + 1} and "
            f"{second[0].start_mark.line + 1}"
        ),
    )


def _get_scalars(node: Any) -> list[Any]:
    nodes = node.value if node.id == "sequence" else [node]
    if any(item.id != "scalar" for item in nodes):
        raise ValueError(f"line {node.start_mark.line + 1} must hold a value or a list of values")
    return list(nodes)


def _read_configuration(path: DataPath, directory: DataPath | None) -> Configuration:
    pairs = _parse_yaml(path)
    nodes = {key: value for key, (_, value) in pairs.items()}
    if not nodes.keys() & {"names", "nc"}:
        raise CoteachError(f"{path} has neither `names` nor `nc`, so it is no YOLO configuration")
    try:
        names = _parse_names(nodes["names"], path) if "names" in nodes else {}
        class_count = int(nodes["nc"].value) if "nc" in nodes else len(names)
        shape = [n.value for n in _get_scalars(nodes["kpt_shape"])] if "kpt_shape" in nodes else []
        keypoint_count, dimension_count = map(int, shape or (0, 0))
        scalars = [
            (s, n) for k, s in SPLIT_KEYS.items() if k in nodes for n in _get_scalars(nodes[k])
        ]
        declared = _get_scalars(nodes["path"])[0] if "path" in nodes else None
    except CoteachError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        raise CoteachError(f"cannot read {path}: {summarise_error(error)}") from error
    if names and class_count != len(names):
        raise CoteachError(f"{path} has `nc: {class_count}`, but {len(names)} entries in `names`")
    root = _find_root(path, directory, declared and declared.value, [n.value for _, n in scalars])
    entries = [
        Entry(split, node.value, _get_span(node), _find_entry(node.value, root))
        for split, node in scalars
    ]
    spans = (_get_span(pairs["path"][0])[0], *_get_span(declared)) if declared else None
    value_count = keypoint_count * dimension_count
    return Configuration(path, root, entries, names, class_count, value_count, spans)


def _get_span(node: Any) -> tuple[int, int]:
    return node.start_mark.index, node.end_mark.index


def _parse_names(node: Any, path: DataPath) -> dict[int, str]:
    if node.id == "mapping":
        return {int(code): str(n.value) for code, (_, n) in _index_pairs(node, path).items()}
    if node.id == "scalar":  # Darknet's way: the name of a file
        raise ValueError("`names` must be a list, or a mapping from class ids")
    return dict(enumerate(item.value for item in _get_scalars(node)))


def resolve_path(base: DataPath, text: str) -> DataPath:
    """Join `text` to `base` unless it is absolute, and remove `..` without following links."""
    text = text.replace("\\", "/")
    path = Path(text) if os.path.isabs(text) else join_path(base, text)
    return Path(os.path.normpath(path)) if isinstance(path, Path) else path


def _list_bases(directory: DataPath) -> list[DataPath]:
    """Return the working directories from which a relative path may have been meant."""
    return [directory, *([Path.cwd(), *directory.parents] if isinstance(directory, Path) else [])]


def _find_root(
    path: DataPath, directory: DataPath | None, declared: str | None, entries: Sequence[str]
) -> DataPath:
    """Return the first candidate that has an entry. `path:` is stale in data that has moved."""
    parent = resolve_path(path.parent, ".")
    candidates = [resolve_path(base, declared) for base in _list_bases(parent)] if declared else []
    candidates += [parent, *([directory] if directory else [])]
    if directory:  # A copy of a data set is read, although its `path:` names the original.
        candidates.sort(key=lambda root: not is_inside(root, resolve_path(directory, ".")))
    return next(
        (
            root
            for root in candidates
            if root.is_dir()
            and (not entries or any(resolve_path(root, e).exists() for e in entries))
        ),
        parent,
    )


def _iterate_candidates(text: str, bases: Sequence[DataPath]) -> Iterator[DataPath]:
    """Yield `text` from each base, and then its suffixes from the first, longest first. These are
    for Roboflow's `../train/images`, CVAT's `data/images/…`, and paths from another machine."""
    yield from (resolve_path(base, text) for base in bases)
    parts = [part for part in text.replace("\\", "/").split("/") if part]
    yield from (resolve_path(bases[0], "/".join(parts[n:])) for n in range(len(parts)))


def _find_entry(text: str, root: DataPath) -> DataPath | None:
    return next((path for path in _iterate_candidates(text, [root]) if path.exists()), None)


def read_image_list(path: DataPath, root: DataPath) -> list[tuple[str, DataPath | None]]:
    """Return each line and its image. As in Ultralytics, `./` is the list's own directory, and
    other relative paths start at a working directory."""
    directories: dict[str, DataPath] = {}
    bases = [root, path.parent, *_list_bases(root)[1:]]

    def find_image(line: str) -> DataPath | None:
        directory, name = posixpath.split(line := line.strip().replace("\\", "/"))
        if not is_image_name(line):
            return None
        if directory not in directories:
            own = [resolve_path(path.parent, line)] if line.startswith("./") else []
            candidates = [*own, *_iterate_candidates(line, bases)]
            if not (image := next((c for c in candidates if c.is_file()), None)):
                return None
            directories[directory] = image.parent
        return directories[directory] / name

    return [(line, find_image(line)) for line in read_text(path, "utf-8-sig").splitlines()]


def list_images(configuration: Configuration) -> dict[DataPath, str]:
    """Return each listed image's split. An image that several splits list is trained on."""
    splits: dict[DataPath, str] = {}
    for entry in configuration.entries:
        if not entry.path:
            message = f"{configuration.path} names {quote_name(entry.text)} for {entry.split}, "
            message += f"which does not exist in {configuration.root}"
            if entry.split != "test":  # Ultralytics does not open it for training either.
                raise CoteachError(message)
            logger.warning(f"{message}.")
        elif entry.is_list():
            lines = read_image_list(entry.path, configuration.root)
            splits |= {image: entry.split for _, image in lines if image}
            if missing := [line for line, image in lines if line.strip() and not image]:
                message = f"{entry.path} lists images that cannot be found "
                message += f"({len(missing):,}, such as {quote_name(missing[0][:200])})"
                if not any(image for _, image in lines):
                    raise CoteachError(message)
                logger.warning(f"{message}.")
        elif entry.path.is_dir():
            names = walk_directory(entry.path).list_usable_images()
            splits |= {entry.path / name: entry.split for name in names}
        else:
            splits[entry.path] = entry.split
    return splits
