"""The choice of readouts, with each of its parts removed. Arguments select the label columns."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.common import END_TO_END, Column, parse_column, print_table
from benchmarks.on_features import Arrays, run_trial
from coteach.auditing.selection import MIN_Z_SCORE, select_blocks
from coteach.config.readouts import list_readouts
from coteach.data.digests import add_digests
from coteach.pipeline.planning.sample import TEST_SIZE, Sample

READOUTS = list_readouts(12)
# The suffixes of the candidates, the sample size, and the z-score that a step needs.
VARIANTS = {
    "`auto`": ("", TEST_SIZE, MIN_Z_SCORE),
    "`output` alone": ("output", TEST_SIZE, MIN_Z_SCORE),
    "without `centre`": (("output", "mean", "max"), TEST_SIZE, MIN_Z_SCORE),
    "on 300 images": ("", 300, MIN_Z_SCORE),
    "taking three standard errors": ("", TEST_SIZE, 3),
}


@functools.cache
def load_blocks(data: Column, split: str) -> dict[str, np.ndarray]:
    features = data.load_features(split, readouts=READOUTS)
    return dict(zip(READOUTS, np.split(features, len(READOUTS), 1), strict=True))


@functools.cache
def score_readouts(data: Column, names: tuple[str, ...]) -> str:
    train, test = (
        np.hstack([load_blocks(data, split)[n] for n in names]) for split in ("train", "test")
    )
    scores = run_trial(
        Arrays(
            train, data.read_labels(), data.read_true_labels(), test, data.read_true_labels("test")
        )
    )
    return f"{scores['accuracy']:.1f} / {scores['F1']:.1f} ({', '.join(names)})"


def measure_cells(
    columns: list[Column], suffixes: str | tuple[str, ...], size: int, z_score: float
) -> Iterator[str]:
    candidates = [name for name in READOUTS if name.endswith(suffixes)]
    for data in columns:
        dataset = data.read("train")
        sample, labels = Sample.draw(add_digests(dataset.listing)[0]).select_test(size)
        row_by_name = {name: row for row, name in enumerate(dataset.train.names)}
        rows = [row_by_name[name] for name in sample.names]
        blocks = [load_blocks(data, "train")[name][rows] for name in candidates]
        indices = select_blocks(blocks, labels, sample.get_group_ids(), z_score)
        yield score_readouts(data, tuple(candidates[index] for index in indices))


if __name__ == "__main__":
    chosen = list(map(parse_column, sys.argv[1:] or END_TO_END))
    print_table(
        ["Accuracy / F1", *map(str, chosen)],
        ([name, *measure_cells(chosen, *variant)] for name, variant in VARIANTS.items()),
    )
