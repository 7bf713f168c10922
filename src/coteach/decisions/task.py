"""The labels on which a decision was made, and whether other data has the same ones."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from coteach.decisions.decision import compute_id

PREFIX_BYTES = 5  # of a digest; among a million images one in a million prefixes collides
SAMPLE_SIZE, MIN_CLASS_SAMPLE_SIZE = 1024, 16
MIN_OVERLAP = 8  # Fewer shared images cannot show whether two labellings agree.
MIN_RENAME_OVERLAP = 3
# Class-balanced, on a scale from 0 for chance to 1. Data that keeps no class name needs the second.
MIN_AGREEMENT, MIN_RENAMED_AGREEMENT = 2 / 3, 0.9

Labels = Mapping[bytes, str]  # by the prefix of an image's digest


@dataclass(frozen=True)
class Task:
    """A sample of a data set's labels: the images with the smallest digests in each class."""

    id: str = ""
    prefixes: dict[str, list[bytes]] = field(default_factory=dict)  # by class

    @classmethod
    def from_labels(cls, labels: Labels) -> Self:
        by_class = defaultdict(list)
        for prefix, label in labels.items():
            by_class[label].append(prefix)
        size = max(MIN_CLASS_SAMPLE_SIZE, SAMPLE_SIZE // max(len(by_class), 1))
        prefixes = {label: heapq.nsmallest(size, by_class[label]) for label in sorted(by_class)}
        parts = (f"{label} {b''.join(sample).hex()}" for label, sample in prefixes.items())
        return cls(compute_id("t", *parts) if prefixes else "", prefixes)


class TaskMatch(NamedTuple):
    classes: dict[str, str]  # the data's name for each class of the task that the sample shows
    is_confirmed: bool  # False if too few images are shared, so that only names can be compared


def match_task(
    task: Task,
    labels: Labels,
    classes: Collection[str],
    decided: Collection[tuple[bytes, str]],
    renames: Collection[tuple[str, str]],
) -> TaskMatch | None:
    """Returns None if `labels` divide the shared images differently from `task`.

    Args:
        classes: All the values of `labels`.
        decided: (prefix, label) of each decision. The data may have adopted these labels.
        renames: (old, new) of each class that a decision renames. Either side may have adopted it.
    """
    pairs = Counter[tuple[str, str]]()
    for old, prefixes in task.prefixes.items():
        for prefix in prefixes:
            if new := labels.get(prefix):
                first = new if (prefix, new) in decided and new in task.prefixes else old
                pairs[first, first if (new, first) in renames else new] += 1
    sizes = Counter[str]()
    for (old, _), count in pairs.items():
        sizes[old] += count
    class_count = max(len(sizes), len({new for _, new in pairs}))
    if sizes.total() < MIN_OVERLAP or class_count < 2:
        return TaskMatch({}, is_confirmed=False)

    mapping: dict[str, str] = {}
    taken = set()
    for old, new in sorted(pairs, key=lambda pair: (-pairs[pair], pair[0] != pair[1], pair)):
        is_gone = old not in classes
        is_merge = (old, new) in renames or (is_gone and new in task.prefixes)
        is_supported = old == new or is_gone or pairs[old, new] >= MIN_RENAME_OVERLAP
        if old not in mapping and is_supported and (is_merge or old == new or new not in taken):
            mapping[old] = new
            taken.add(new)
    weights = {old: min(size, MIN_OVERLAP) for old, size in sizes.items()}
    agreement = sum(weights[old] * pairs[old, new] / sizes[old] for old, new in mapping.items())
    chance = 1 / class_count
    minimum = MIN_AGREEMENT if any(new in task.prefixes for new in taken) else MIN_RENAMED_AGREEMENT
    is_same = (agreement / sum(weights.values()) - chance) / (1 - chance) >= minimum
    return TaskMatch(mapping, is_confirmed=True) if is_same else None
