"""Pascal VOC: one XML file for each image."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from coteach.data.boxes.base import (
    AnnotationFile,
    Box,
    build_mapping,
    find_path_split,
    get_stem,
    select_probes,
)
from coteach.data.boxes.xml_spans import Span, iterate_spans, replace_spans
from coteach.data.listing import ReadOptions, escape_file_name, normalise_image_name
from coteach.data.sources.filesystem import map_requests
from coteach.data.sources.paths import DataPath, join_path
from coteach.data.splits import CONTAINER_NAMES, SPLITS
from coteach.data.tables.header import is_image_name
from coteach.data.tables.text import parse_xml
from coteach.data.walk import Tree
from coteach.errors import CoteachError, quote_name
from coteach.urls import is_url

SPLIT_DIRECTORY = "ImageSets/Main"


def read_files(root: DataPath, _options: ReadOptions, tree: Tree | None) -> list[AnnotationFile]:
    if not tree:
        return []
    images = tree.list_usable_images()
    names = [name for name in tree.annotations if name.lower().endswith(".xml")]
    if any("/JPEGImages/" in f"/{image}" for image in images):
        names = [name for name in names if "/Annotations/" in f"/{name}"] or names
    is_remote = is_url(str(root))
    probes = map_requests(
        lambda n: join_path(root, n).read_bytes(), select_probes(names), is_remote
    )
    if not any(b"<bndbox" in content for content in probes):
        return []
    names.sort(key=lambda name: name.split("/"))
    parsed = map_requests(lambda name: parse_xml(join_path(root, name)), names, is_remote)
    contents = {n: c for n, c in zip(names, parsed, strict=True) if c.tag == "annotation"}
    image_by_name, split_lists = _match_images(root, contents, images), _SplitLists(root, tree)
    files = []
    for name, content in contents.items():
        path, image = join_path(root, name), image_by_name.get(name, "")
        split = split_lists.find_split(name, find_path_split(posixpath.dirname(image or name)))
        size = _read_numbers(content, "size", ("width", "height"), path)
        boxes = [
            Box(
                escape_file_name(image or name),
                str(join_path(root, image)) if image else "",
                (item.findtext("name") or "").strip(),
                _read_numbers(item, "bndbox", ("xmin", "ymin", "xmax", "ymax"), path),
                size,
                "" if split else f"not listed in {SPLIT_DIRECTORY}",
            )
            for item in content.findall("object")
        ]
        rewrite = functools.partial(_rewrite_file, path)
        files.append(AnnotationFile(path, split or "train", boxes, [], rewrite))
    return files


def _read_numbers(
    parent: ElementTree.Element, tag: str, keys: Sequence[str], path: DataPath
) -> list[float]:
    try:
        return [float(parent.findtext(f"{tag}/{key}") or 0) for key in keys]
    except ValueError as error:
        raise CoteachError(f"the {tag} in {path} is not numbers") from error


def _make_keys(name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each directory in the path, with the path's directories if that one is masked."""
    parts = name.split("/")[:-1]
    for index, part in enumerate(parts):
        yield part, (*parts[:index], "", *parts[index + 1 :])


def _match_images(
    root: DataPath, contents: Mapping[str, ElementTree.Element], images: Sequence[str]
) -> dict[str, str]:
    """An annotation's image is beside it, or at the same path under `JPEGImages` or `images`.
    For a directory of annotations without such images, it is the only image of that name."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    by_key: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for image in images:
        by_stem[stem := get_stem(image)].append(image)
        by_key[stem, tuple(image.split("/")[:-1])].append(image)
        for directory, key in _make_keys(image):
            if directory.lower() in CONTAINER_NAMES:
                by_key[stem, key].append(image)
    file_names = {
        name: posixpath.basename(normalise_image_name(content.findtext("filename") or ""))
        for name, content in contents.items()
    }
    # `filename` is stale in renamed data, so the annotation's own name takes precedence.
    has_own_stems = any(get_stem(name) in by_stem for name in contents)
    stems = {name: get_stem(name if has_own_stems else file_names[name]) for name in contents}
    candidates = {
        name: by_key.get((stem, tuple(name.split("/")[:-1])))
        or [image for _, key in _make_keys(name) for image in by_key.get((stem, key), ())]
        for name, stem in stems.items()
    }
    paired_directories = {posixpath.dirname(name) for name in contents if candidates[name]}
    matches = {}
    for name, found in candidates.items():
        if (directory := posixpath.dirname(name)) not in paired_directories:
            split = find_path_split(directory, "")
            found = [
                image
                for image in by_stem.get(stems[name], ())
                if not split or find_path_split(posixpath.dirname(image), split) == split
            ]
        found = [image for image in found if "/JPEGImages/" in f"/{image}"] or found
        found = [i for i in found if posixpath.basename(i) == file_names[name]] or found
        if len(found) > 1:
            raise CoteachError(
                f"{root / name} may annotate {found[0]} or {found[1]}; put each XML file beside "
                "its image, or use the directories Annotations and JPEGImages"
            )
        if found:
            matches[name] = found[0]
    build_mapping(
        ((image, name) for name, image in matches.items()),
        lambda image, first, second: f"both {root / first} and {root / second} annotate {image}",
    )
    return matches


class _SplitLists:
    """The files in `ImageSets/Main`. An id is a path below `Annotations`, without its extension."""

    def __init__(self, root: DataPath, tree: Tree) -> None:
        self._root = root
        # The data set's directory: {split: {id: the list's name}}
        self._lists: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        for name in tree.tables:
            directory, stem = posixpath.dirname(name), get_stem(name).lower()
            if f"/{directory}".endswith(f"/{SPLIT_DIRECTORY}") and stem in {*SPLITS, "trainval"}:
                text = join_path(root, name).read_bytes().decode("utf-8-sig", "replace")
                lines = filter(None, map(normalise_image_name, text.splitlines()))
                ids = (posixpath.splitext(n)[0] if is_image_name(n) else n for n in lines)
                lists = self._lists[directory.removesuffix(SPLIT_DIRECTORY)]
                lists.setdefault(SPLITS.get(stem, stem), {}).update(dict.fromkeys(ids, name))

    def find_split(self, name: str, default: str) -> str:
        """Return an empty string if there is a training list, and no list has the annotation."""
        base = max((b for b in self._lists if name.startswith(b)), key=len, default="")
        lists, relative = self._lists.get(base, {}), name.removeprefix(base)
        image_id = normalise_image_name(posixpath.splitext(relative.split("/", 1)[-1])[0])
        for key in (image_id, get_stem(name)):
            found = {split: ids[key] for split, ids in lists.items() if key in ids}
            held_out = [split for split in ("test", "val") if split in found]
            if held_out and "train" in found:
                raise CoteachError(
                    f"both {self._root / found['train']} and {self._root / found[held_out[0]]} "
                    f"list {quote_name(key)}"
                )
            if found:
                return held_out[0] if held_out else "train"
        return "" if lists.get("train") else default


def _rewrite_file(path: DataPath, labels: Mapping[int, str]) -> bytes:
    content, replacements = path.read_bytes(), []
    objects: list[Span] = []
    names: dict[int, tuple[int, int]] = {}
    for span in iterate_spans(content):
        if span.tags == ("object",):
            objects.append(span)
        elif span.tags == ("object", "name"):
            names.setdefault(len(objects), (span.start, span.stop))
    for index, label in labels.items():
        _, start, content_start, stop = objects[index]
        if label:
            start, stop = names.get(index, (content_start, content_start))
        element = f"<name>{escape(label)}</name>" if label else ""
        replacements.append((start, stop, element.encode("ascii", "xmlcharrefreplace")))
    return replace_spans(content, replacements)
