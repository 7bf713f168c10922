"""Near-duplicates across all splits, and leaks from training into the held-out splits."""

from typing import NamedTuple

import numpy as np

from coteach.auditing.duplicates import CopyGraph
from coteach.auditing.neighbours import find_neighbours
from coteach.data.dataset import Dataset
from coteach.data.safe_csv import format_csv
from coteach.pipeline.embed import FeatureSet


class Duplicates(NamedTuple):
    """One entry per image of every split, the training split first."""

    set_ids: np.ndarray  # −1 for an image with no duplicate
    is_conflict: np.ndarray
    is_leak: np.ndarray  # its set spans training and another split, or it is in a training group
    known_images: dict[int, str] = {}

    def get_leak_mask(self, dataset: Dataset, split: str) -> np.ndarray:
        return dataset.divide_by_split(self.is_leak)[split]

    def count_leaks(self, dataset: Dataset) -> int:
        """Counts the val and test images that are leaks, and a batch's known images."""
        is_leaked = self.is_leak.copy()
        is_leaked[: len(dataset.train)] = False
        is_leaked[list(self.known_images)] = True
        return int(is_leaked.sum())

    def add_known_images(self, known_images: dict[int, str], conflicts: list[int]) -> "Duplicates":
        """`conflicts` are the rows whose known image is a copy with another label."""
        is_leak, is_conflict = self.is_leak.copy(), self.is_conflict.copy()
        is_leak[list(known_images)], is_conflict[conflicts] = True, True
        return self._replace(is_leak=is_leak, is_conflict=is_conflict, known_images=known_images)


def find_duplicates(dataset: Dataset, embedding: FeatureSet | None) -> Duplicates:
    """Without features, only identical files are found."""
    training_count, splits = len(dataset.train), dataset.splits.values()
    digests = [digest for samples in splits for digest in samples.rows.digests]
    first_rows: dict[bytes, int] = {}
    sets = np.array([first_rows.setdefault(digest, row) for row, digest in enumerate(digests)])
    labels = np.concatenate([samples.labels for samples in splits])
    if embedding:
        graph = embedding.index.copies
        if dataset.used > len(graph.rows):
            scaling = embedding.index.scaling
            scaled = scaling.view_scaled(*embedding.features.values())
            neighbours = find_neighbours(scaled)
            graph = CopyGraph.build(scaled, neighbours, measured_width=scaling.measured_width)
        sets = graph.find_reported_sets(labels)[sets]
    sizes = np.bincount(sets)
    training_sizes = np.bincount(sets[:training_count], minlength=len(sizes))
    is_leak = ((training_sizes > 0) & (training_sizes < sizes))[sets]
    training_groups = set(dataset.train.rows.groups) - {""}
    groups = [group for samples in splits for group in samples.rows.groups][training_count:]
    is_leak[training_count:] |= np.array([group in training_groups for group in groups], bool)
    set_of_pair = np.unique(np.stack([sets, labels])[:, labels >= 0], axis=1)[0]
    is_conflict = np.bincount(set_of_pair, minlength=len(sizes)) > 1
    return Duplicates(np.where(sizes[sets] > 1, sets, -1), is_conflict[sets], is_leak)


def format_duplicates_csv(dataset: Dataset, duplicates: Duplicates) -> str:
    splits, set_ids, known = dataset.splits.values(), duplicates.set_ids, duplicates.known_images
    flags = duplicates.is_conflict, duplicates.is_leak
    names = [name for samples in splits for name in samples.names]
    split_names = [split for samples in splits for split in samples.rows.splits]
    labels = np.concatenate([samples.labels for samples in splits])
    classes = [*dataset.classes, *dataset.unseen, ""]
    indices = np.flatnonzero((set_ids >= 0) | duplicates.is_leak)
    lines = (
        [str(set_ids[i]) if set_ids[i] >= 0 else "", names[i], split_names[i], classes[labels[i]]]
        + [str(flag[i]).lower() for flag in flags]
        + [known.get(i, "")] * bool(known)
        for i in indices[np.argsort(set_ids[indices], kind="stable")]
    )
    header = ["set", "image", "split", "label", "conflict", "leak"] + ["known_image"] * bool(known)
    return format_csv(header, lines)
