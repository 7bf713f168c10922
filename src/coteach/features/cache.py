"""Cached features, in shards of (image digest, features) records, and cached plans."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from coteach import cache
from coteach.auditing.archive import read_archive, write_archive
from coteach.config.readouts import TOKENS
from coteach.data.images import Preprocessing
from coteach.errors import CoteachError, quote_name

GRAPH_VERSION = 4  # Increment when a change makes cached graphs unusable or wrong.
FEATURE_VERSION = 2  # Increment when decoding or a backbone's output changes.
MAX_TOKEN_BYTES = 2**30  # of one data set; the cache keeps twice as many


def format_feature_key(weights_digest: str, preprocessing: Preprocessing, precision: str) -> str:
    """Any change to this text invalidates every user's cached features."""
    shape = f"Preprocessing(size={preprocessing.size}, short_edge={preprocessing.short_edge})"
    ranges = "".join(
        f" {kind} {quote_name(low)} {quote_name(high)}"
        for kind, (low, high) in preprocessing.value_ranges
    )
    return f"{FEATURE_VERSION} {weights_digest} {shape} {precision}{ranges}"


class FeatureShards:
    """Features by image digest, for one `format_feature_key`."""

    def __init__(self, key: str, width: int, kind: str = "features") -> None:
        name = cache.compute_digest(key.encode()).hex()
        self.directories = [root / kind / name for root in cache.list_cache_roots()]
        self.dtype = np.dtype([("key", f"V{cache.KEY_BYTES}"), ("features", "<f2", width)])

    def add_shard(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        shard = np.empty(len(keys), self.dtype)
        shard["key"], shard["features"] = keys, features
        with cache.tolerate_write_errors():
            cache.store_content(self.directories[-1], ".shard", shard.tobytes())

    def find_features(self, requested: set[bytes]) -> Iterator[tuple[list[bytes], np.ndarray]]:
        for path in sorted(p for directory in self.directories for p in directory.glob("*.shard")):
            if content := cache.read_verified(path):
                shard = np.frombuffer(content, self.dtype)
                keys = shard["key"].tolist()
                if hits := [row for row, key in enumerate(keys) if key in requested]:
                    yield [keys[row] for row in hits], shard["features"][hits]

    def count_missing(self, requested: set[bytes]) -> int:
        return len(requested.difference(*(keys for keys, _ in self.find_features(requested))))


def get_or_make_value[Value](key: object, kind: type[Value], make: Callable[[], Value]) -> Value:
    """The cached result of `make`, by the `repr` of `key`."""
    name = f"plans/{cache.compute_digest(repr(key).encode()).hex()}.npz"
    for root in cache.list_cache_roots():
        with contextlib.suppress(CoteachError):
            return read_archive(root / name, kind)
    value = make()
    with cache.tolerate_write_errors():
        write_archive(cache.get_cache_root() / name, value)
    return value


def trim_token_cache() -> None:
    """Delete the oldest shards of tokens, which are fifty times the size of features."""
    with contextlib.suppress(FileNotFoundError):  # Another run is trimming it.
        shards = {path: path.stat() for path in cache.get_cache_root().glob(f"{TOKENS}/*/*.shard")}
        total_bytes = 0
        for path in sorted(shards, key=lambda path: -shards[path].st_mtime):
            total_bytes += shards[path].st_size
            if total_bytes > 2 * MAX_TOKEN_BYTES:
                path.unlink()
