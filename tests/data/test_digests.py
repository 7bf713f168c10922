"""The index of digests, which must never change a result."""

import contextlib
import sqlite3

import pytest

from coteach.data import digests
from coteach.data.sources import Source


@pytest.fixture
def sources(clean_photos):
    return [Source(str(path)) for path in clean_photos.glob("*/*")]


def test_a_locked_index_is_kept(sources, empty_feature_cache, monkeypatch):
    monkeypatch.setattr(digests, "LOCK_TIMEOUT", 0)
    expected, path = digests.compute_digests(sources), empty_feature_cache / digests.INDEX_NAME
    content = path.read_bytes()
    with contextlib.closing(sqlite3.connect(path)) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        assert digests.compute_digests(sources) == expected
    assert path.read_bytes() == content


def test_a_corrupt_index_is_rebuilt(sources, empty_feature_cache):
    expected, path = digests.compute_digests(sources), empty_feature_cache / digests.INDEX_NAME
    path.write_bytes(b"not a database" * 100)
    assert digests.compute_digests(sources) == digests.compute_digests(sources) == expected
    assert path.read_bytes().startswith(b"SQLite")


def test_an_index_that_cannot_be_opened_is_bypassed(sources, empty_feature_cache):
    (empty_feature_cache / digests.INDEX_NAME).mkdir()
    assert len(digests.compute_digests(sources).values) == len(sources)
