"""Choices of features in the cache, by the sample and the rule that gave them."""

import contextlib

import numpy as np

from coteach import cache, distributed
from coteach.auditing.archive import read_archive, write_archive
from coteach.data.listing import Rows
from coteach.errors import CoteachError


def get_choice_name(rule_version: int, candidates: object, sample: Rows, labels: np.ndarray) -> str:
    key = repr([rule_version, candidates, sample.digests, labels.tolist(), sample.groups])
    return f"choices/{cache.compute_digest(key.encode()).hex()}.npz"


def read_choice[Value](name: str, kind: type[Value]) -> Value | None:
    """The first rank's, on every rank."""

    def read_first() -> Value | None:
        for root in cache.list_cache_roots():
            with contextlib.suppress(CoteachError):
                return read_archive(root / name, kind)
        return None

    return distributed.run_on_rank_zero(read_first)


def write_choice(name: str, value: object) -> None:
    distributed.run_on_rank_zero(lambda: write_archive(cache.get_cache_root() / name, value))
