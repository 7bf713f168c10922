"""Choices of features in the cache, by the sample and the rule that gave them."""

import contextlib
from collections.abc import Callable

import numpy as np

from coteach import cache
from coteach.auditing.archive import read_archive, write_archive
from coteach.data.listing import Rows
from coteach.errors import CoteachError


def get_or_make_choice[Value](
    rule: tuple[int, object],
    sample: Rows,
    labels: np.ndarray,
    kind: type[Value],
    choose: Callable[[], Value],
) -> Value:
    """The cached result of `choose`. `rule` is its version, and its other inputs."""
    key = repr([*rule, sample.digests, labels.tolist(), sample.groups])
    name = f"choices/{cache.compute_digest(key.encode()).hex()}.npz"
    for root in cache.list_cache_roots():
        with contextlib.suppress(CoteachError):
            return read_archive(root / name, kind)
    choice = choose()
    with cache.tolerate_write_errors():
        write_archive(cache.get_cache_root() / name, choice)
    return choice
