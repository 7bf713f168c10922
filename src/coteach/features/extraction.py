"""Features for a list of images: from the cache where it has them, else computed and added."""

import functools
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coteach import cache, distributed
from coteach.auditing.matrix import MAX_STORED_CELLS
from coteach.config.readouts import TOKENS
from coteach.data.digests import compute_digests
from coteach.data.sources import Source
from coteach.errors import CoteachError, UnreadableImageError, format_parameter
from coteach.features.cache import trim_token_cache
from coteach.features.frozen import FrozenBackbone
from coteach.inference.engines import run_inference
from coteach.progress import logger

SHARD_SECONDS = 5  # The most work that an interrupted run loses.
SHARD_ROWS, SHARD_CELLS = 8192, 2**24


@dataclass(frozen=True)
class Features:
    values: np.ndarray  # (N, D) float16; the rows of unreadable images are undefined
    unreadable: dict[int, str]  # row: reason
    computed: int  # how many were not in the cache

    def compact_rows(self) -> np.ndarray:
        """The readable rows, moved up within `values` so that it is not copied."""
        rows = np.delete(np.arange(len(self.values)), list(self.unreadable))
        for start in range(0, len(rows), SHARD_ROWS):
            block = rows[start : start + SHARD_ROWS]
            self.values[start : start + len(block)] = self.values[block]
        return self.values[: len(rows)]


class _Shard(NamedTuple):
    keys: list[bytes]
    features: np.ndarray
    failures: dict[bytes, str]  # digest: reason


def extract_features(
    sources: Sequence[Source],
    backbone: FrozenBackbone,
    digests: Sequence[bytes] | None = None,
    keep_tokens: bool = False,
) -> Features:
    """`digests` are those of `sources`, if they are known. `keep_tokens` also caches the tokens
    of the images that are computed, which spares adaptation a second pass."""
    rows, unreadable = _group_rows_by_digest(sources, digests)
    missing, values = dict(rows), allocate_features(len(sources), backbone.width)

    def fill_rows(keys: list[bytes], features: np.ndarray) -> None:
        for key, row in zip(keys, features, strict=True):
            for position in missing.pop(key, ()):
                values[position] = row

    for keys, features in backbone.open_shards().find_features(set(rows)):
        fill_rows(keys, features)
    # In the order of the sources, which Parquet needs.
    images = sorted((sources[positions[0]], key) for key, positions in missing.items())
    if images:
        logger.info(f"Computing features for {len(images):,} images ({backbone.precision}).")
        for shard in distributed.stream_from_ranks(
            functools.partial(_compute_shards, backbone, keep_tokens and backbone.token_width > 0),
            images,
        ):
            fill_rows(shard.keys, shard.features)
            for key, reason in shard.failures.items():
                unreadable |= dict.fromkeys(rows[key], reason)
    if backbone.adapter:
        backbone.adapter.insert_held_out(values, rows)
    return Features(values, unreadable, len(images) - len(missing))


def _compute_shards(
    backbone: FrozenBackbone, keep_tokens: bool, images: Sequence[tuple[Source, bytes]]
) -> Iterator[_Shard]:
    """The features of (source, digest) pairs. Each shard is in the cache when it is yielded."""
    computing = backbone.append_tokens() if keep_tokens else backbone
    engine, sources = computing.create_engine(len(images)), [source for source, _ in images]
    results = run_inference(
        engine, backbone.preprocessing, sources, "Computing features", backbone.cost
    )
    fresh, failures = dict[bytes, np.ndarray](), dict[bytes, str]()
    last_write = time.monotonic()
    for count, ((_, key), result) in enumerate(zip(images, results, strict=True), 1):
        if isinstance(result, UnreadableImageError):
            failures[key] = str(result)
        else:
            fresh[key] = result
        is_full = len(fresh) >= min(SHARD_ROWS, SHARD_CELLS // computing.width)
        is_due = is_full or time.monotonic() - last_write > SHARD_SECONDS
        if fresh and (is_due or count == len(images)):
            features = _round_to_float16(np.stack(list(fresh.values())), backbone.name)
            if keep_tokens:
                features, tokens = np.split(features, [backbone.width], 1)
                backbone.select_tokens().open_shards().add_shard(list(fresh), tokens)
            backbone.open_shards().add_shard(list(fresh), features)
            yield _Shard(list(fresh), features, {})
            fresh, last_write = {}, time.monotonic()
    if TOKENS in computing.readouts:
        trim_token_cache()
    yield _Shard([], np.empty(0), failures)


def allocate_features(row_count: int, width: int) -> np.ndarray:
    """A large matrix is mapped from an unnamed file, so the system can page it out."""
    if row_count * width > MAX_STORED_CELLS:
        root = cache.get_cache_root()
        # A write to a mapped file on a full disk would kill the process.
        if shutil.disk_usage(root).free > 4 * row_count * width:  # room for its shards too
            with tempfile.TemporaryFile(dir=root) as file:
                return np.asarray(np.memmap(file, np.float16, "w+", shape=(row_count, width)))
    return np.zeros((row_count, width), np.float16)


def _group_rows_by_digest(
    sources: Sequence[Source], digests: Sequence[bytes] | None
) -> tuple[dict[bytes, list[int]], dict[int, str]]:
    rows, unreadable = defaultdict(list), {}
    if digests is None:
        found = compute_digests(sources)
        digests = [found.values.get(source, b"") for source in sources]
        unreadable = {
            n: found.unreadable[s] for n, s in enumerate(sources) if s in found.unreadable
        }
    for row, digest in enumerate(digests):
        if digest:
            rows[digest].append(row)
    return dict(rows), unreadable


def _round_to_float16(features: np.ndarray, name: str) -> np.ndarray:
    """Rounded as the cache stores them, so that a cold run and a warm one agree exactly."""
    if not np.abs(features).max() < np.finfo(np.float16).max:
        raise CoteachError(
            f"{name} gives features that overflow; try {format_parameter('precision', 'float32')}"
        )
    return features.astype(np.float16)
