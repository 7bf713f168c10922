"""Which samples a phase trains on, and in what order."""

import math
import zlib

import numpy as np

from coteach.training.validation import split_into_batches


def derive_seed(seed: int, *purpose: object) -> int:
    """Each phase and epoch has its own seed, so a resumed run needs no generator's state."""
    words = [seed, *(zlib.crc32(str(part).encode()) for part in purpose)]
    return int(np.random.SeedSequence(words).generate_state(1)[0])


def sample_balanced_subset(
    labels: np.ndarray, trusted: np.ndarray, size: int, seed: int
) -> np.ndarray:
    """Returns `size` / classes random indices of each class at most, reviewed samples first."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), ~trusted, labels))
    counts = np.bincount(labels)
    index_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[index_in_class < math.ceil(size / np.count_nonzero(counts))])


def shuffle_into_batches(rows: np.ndarray, batch_size: int, seed: int) -> list[np.ndarray]:
    """A last batch of one row is merged into the previous batch."""
    batches = split_into_batches(np.random.default_rng(seed).permutation(rows), batch_size)
    if len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [np.concatenate(batches[-2:])]
    return batches
