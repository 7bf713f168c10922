"""Class directories: `class/…`, `split/class/…` or `class/split/…`, perhaps inside wrappers."""

from collections import defaultdict
from collections.abc import Collection

from coteach.data.listing import Listing, Row, Rows, escape_file_name
from coteach.data.sources import Source
from coteach.data.sources.paths import DataPath
from coteach.data.splits import CONTAINER_NAMES, SPLITS, find_split, match_split_names
from coteach.data.walk import Tree
from coteach.errors import CoteachError, format_parameter
from coteach.shell import join_command

Parts = tuple[str, ...]
Interpretation = tuple[str, str, str]  # the label, the split, and any problem

OUTSIDE_SPLITS = "outside the train, val and test directories"


class _AmbiguousLayoutError(Exception):
    """The top directories may be classes, or may each be a data set. Its argument names one."""


def build_listing(path: DataPath, tree: Tree, class_depth: int | None = None) -> Listing:
    directories = {name.rpartition("/")[0] for name in tree.images if name not in tree.problems}
    archive_names = set(tree.archives)
    parts = {name: _split_directory(name, archive_names) for name in directories}
    if class_depth:
        depth, interpretations = 0, {p: _classify_at_depth(p, class_depth) for p in parts.values()}
        has_splits = any(split != "train" for _, split, _ in interpretations.values())
    else:
        depth = _count_wrapper_levels(set(parts.values()))
        try:
            interpretations, has_splits = _classify_directories(
                {value[depth:] for value in parts.values()}
            )
        except _AmbiguousLayoutError as error:
            example = path / "/".join([*max(parts.values(), key=len)[:depth], error.args[0]])
            raise CoteachError(
                f"the directories beside {example} have the same subdirectories. If each is a "
                f"data set, use: {join_command(['coteach', 'train', example])}; if they are "
                f"the classes, pass {format_parameter('class_depth', depth + 1)}"
            ) from None

    def build_row(name: str) -> Row:
        label, split, problem = "", "train", tree.problems.get(name, "")
        if not problem:
            label, split, problem = interpretations[parts[name.rpartition("/")[0]][depth:]]
        return Row(escape_file_name(name), Source(f"{path}/{name}"), label, split, "", problem)

    layout = "class folders with splits" if has_splits else "class folders"
    return Listing(layout, path, Rows.collect(map(build_row, tree.images)))


def _split_directory(name: str, archive_names: Collection[str]) -> Parts:
    """An archive is a directory called by its stem. One that holds directories and names no split
    is only a part of the data, such as `part-1.zip`, and adds no level."""
    parts = name.split("/") if name else []
    for index in range(len(parts) if archive_names else 0):
        if "/".join(parts[: index + 1]) in archive_names:
            stem = parts[index].rpartition(".")[0]
            is_level = index == len(parts) - 1 or find_split(stem)
            return (*parts[:index], *([stem] if is_level else []), *parts[index + 1 :])
    return tuple(parts)


def _count_wrapper_levels(directories: Collection[Parts]) -> int:
    depth = 0
    while len(tops := {parts[depth] for parts in directories if len(parts) > depth}) == 1:
        if tops.pop().lower() in SPLITS or all(len(parts) <= depth + 1 for parts in directories):
            break
        depth += 1
    return depth


def _classify_at_depth(parts: Parts, class_depth: int) -> Interpretation:
    others = parts[: class_depth - 1] + parts[class_depth:]
    return (
        _get_label(parts[class_depth - 1 :]),
        next(filter(None, map(find_split, others)), "train"),
        "",
    )


def _classify_directories(
    directories: Collection[Parts],
) -> tuple[dict[Parts, Interpretation], bool]:
    """Return each directory's interpretation, and whether there are splits."""
    interpretations: dict[Parts, Interpretation] = dict.fromkeys(
        directories, ("", "train", OUTSIDE_SPLITS)
    )
    by_top: dict[str, list[Parts]] = defaultdict(list)
    for parts in sorted(filter(None, directories)):
        by_top[parts[0]].append(parts)
    children = {
        top: {parts[1] for parts in inside if len(parts) > 1} for top, inside in by_top.items()
    }
    # Top directories that hold splits, which in turn hold several classes.
    wrappers = [
        top for top, inside in by_top.items() if not find_split(top) and _holds_data_set(inside)
    ]
    if len(wrappers) > 1:
        raise _AmbiguousLayoutError(wrappers[0])
    for top in wrappers:
        interpretations |= _classify_wrapped(by_top[top])
    if splits := _find_top_splits(directories, children) or {
        t: s for t in by_top if wrappers and (s := find_split(t))
    }:
        for top, split in splits.items():
            depth = _find_class_depth(by_top[top])
            interpretations |= {
                parts: (_get_label(parts[depth:]), split, "") for parts in by_top[top]
            }
    if splits or wrappers:
        return interpretations, True
    second_names = set().union(*children.values())
    splits = match_split_names(second_names)
    if len(set(splits.values())) > 1 and len(splits) == len(second_names):
        interpretations |= {p: (_get_label(p), splits[p[1]], "") for p in directories if len(p) > 1}
        return interpretations, True
    if len(children) > 1 and len(set.intersection(*children.values())) > len(children):
        raise _AmbiguousLayoutError(min(children))
    return {parts: (_get_label(parts), "train", "") for parts in directories}, False


def _classify_wrapped(inside: Collection[Parts]) -> dict[Parts, Interpretation]:
    depth = _count_wrapper_levels(inside)
    interpretations, _ = _classify_directories({parts[depth:] for parts in inside})
    return {parts: interpretations[parts[depth:]] for parts in inside}


def _holds_data_set(inside: Collection[Parts]) -> bool:
    depth = _count_wrapper_levels(inside)
    splits = match_split_names({parts[depth] for parts in inside if len(parts) > depth})
    classes = {p[depth + 1] for p in inside if len(p) > depth + 1 and p[depth] in splits}
    return len(set(splits.values())) > 1 and len(classes) > 1


def _find_top_splits(
    directories: Collection[Parts], children: dict[str, set[str]]
) -> dict[str, str]:
    """`train` beside `car` and `bus` is a class. It is a split if its siblings are splits too, if
    it alone holds directories, or if a sibling holds the same directories."""
    nested = {top for top, names in children.items() if names}
    flat = {parts[0] for parts in directories if len(parts) == 1}
    splits = match_split_names(children)
    named = {top: split for top in children if (split := find_split(top))}
    for top in named:
        similar_tops = [
            other
            for other in nested
            if len(children[top] & children[other]) > max(1, len(children[top]) // 2)
        ]
        if len(similar_tops) > 1:
            unnamed = [other for other in similar_tops if other not in named]
            is_training = len(unnamed) == 1 and "train" not in named.values()
            return splits | {
                t: named.get(t, "train") for t in similar_tops if t in named or is_training
            }
    are_splits = (
        children.keys() <= splits.keys()
        or len(nested & splits.keys()) > 1
        or (bool(nested - flat) and nested <= splits.keys())
    )
    return splits if are_splits else {}


def _find_class_depth(directories: Collection[Parts]) -> int:
    """Skip a split's own wrapper directories, as in `train/train/cat` and `val/images`."""
    depth = 1
    while len(names := {parts[depth] for parts in directories if len(parts) > depth}) == 1:
        name, top = names.pop(), next(iter(directories))[0]
        has_subdirectories = any(len(parts) > depth + 1 for parts in directories)
        repeats_split = find_split(name) == find_split(top) and (has_subdirectories or name == top)
        if not repeats_split and name.lower() not in CONTAINER_NAMES:
            break
        depth += 1
    return depth


def _get_label(parts: Parts) -> str:
    return escape_file_name(parts[0]) if parts else ""
