"""The digest of each image's content, with an index so that an unchanged file is read only once."""

import contextlib
import hashlib
import itertools
import os
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from coteach import cache, progress
from coteach.data.deep_images import Kind, find_deep_kind
from coteach.data.listing import Listing
from coteach.data.sources import Source, filesystem, read_sources, sort_for_reading, stat_file
from coteach.data.sources.store import get_store
from coteach.errors import UnreadableImageError
from coteach.parallel import SliceMapper, map_ordered, map_unsliced
from coteach.urls import is_url

INDEX_NAME = "digests-1.sqlite"
CHUNK_SIZE = 500
LOCK_TIMEOUT = 30  # in seconds

_SCHEMA = "CREATE TABLE IF NOT EXISTS digests (key PRIMARY KEY, stamp, digest, kind) WITHOUT ROWID"


class Digests(NamedTuple):
    values: dict[Source, bytes]
    deep_kinds: dict[Source, Kind]  # of the images that have more than 8 bits
    unreadable: dict[Source, str]


class Entry(NamedTuple):
    key: bytes  # of the source
    version: str  # of the file; empty if it has no reliable one
    digest: bytes = b""
    deep_kind: Kind | None = None
    problem: str = ""


def add_digests(
    listing: Listing, map_slices: SliceMapper = map_unsliced
) -> tuple[Listing, Digests]:
    """A row whose image cannot be read keeps an empty digest."""
    rows = listing.rows
    if not listing.has_images:
        return listing, Digests({}, {}, {})
    found = compute_digests(
        (s for s, problem in zip(rows.sources, rows.problems, strict=True) if not problem),
        map_slices,
    )
    digests = [found.values.get(source, b"") for source in rows.sources]
    return replace(listing, rows=replace(rows, digests=digests)), found


def compute_digests(sources: Iterable[Source], map_slices: SliceMapper = map_unsliced) -> Digests:
    result, *others = map_slices(_read_digests, sort_for_reading(set(sources)))
    for other in others:
        result.values.update(other.values)
        result.deep_kinds.update(other.deep_kinds)
        result.unreadable.update(other.unreadable)
    return result


def _read_digests(sources: Sequence[Source]) -> Digests:
    result = Digests({}, {}, {})
    filesystem.prefetch_files(source.path for source in sources)
    with _open_index() as index, progress.show_bar("Reading", len(sources)) as advance:
        # Parquet's reader is sequential, and a chunk of remote files is concurrent in itself.
        for is_local, group in itertools.groupby(
            sources, lambda s: not (s.column or is_url(s.path))
        ):
            chunks = (
                _look_up_chunk(index, chunk) for chunk in itertools.batched(group, CHUNK_SIZE)
            )
            read_missing = get_store().bind_function(_read_missing)
            for known, fresh in (map_ordered if is_local else map)(read_missing, chunks):
                with contextlib.suppress(sqlite3.Error), index:  # The index only saves time.
                    rows = [entry[:4] for entry in fresh.values() if entry.digest and entry.version]
                    index.executemany("REPLACE INTO digests VALUES (?, ?, ?, ?)", rows)
                for source, entry in (known | fresh).items():
                    if entry.problem:
                        result.unreadable[source] = entry.problem
                    else:
                        result.values[source] = entry.digest
                    if entry.deep_kind:
                        result.deep_kinds[source] = entry.deep_kind
                advance(len(known) + len(fresh))
    return result


def _open_index() -> contextlib.AbstractContextManager[sqlite3.Connection]:
    """Open the index. It only saves time, so an unusable one is replaced by one in memory."""
    path = cache.get_cache_root() / INDEX_NAME
    with contextlib.ExitStack() as stack:
        try:
            index = stack.enter_context(
                contextlib.closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT))
            )
            index.execute("PRAGMA synchronous = OFF")
            index.execute(_SCHEMA)
        except sqlite3.DatabaseError as error:
            stack.close()
            # A locked index, or one on a full disk, is intact. The next run rebuilds a corrupt one.
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                path.unlink(missing_ok=True)
            index = sqlite3.connect(":memory:")
            index.execute(_SCHEMA)
        stack.pop_all()
    return contextlib.closing(index)


def _look_up_chunk(index: sqlite3.Connection, sources: Sequence[Source]) -> dict[Source, Entry]:
    entries = {source: _describe_source(source) for source in sources}
    stored = {}
    with contextlib.suppress(sqlite3.Error):
        query = f"SELECT * FROM digests WHERE key IN ({','.join('?' * len(entries))})"
        stored = {
            row[:2]: Entry(*row) for row in index.execute(query, [e.key for e in entries.values()])
        }
    return {source: stored.get(entry[:2], entry) for source, entry in entries.items()}


def _describe_source(source: Source) -> Entry:
    fields = tuple(source) if source.extent else source[:-1]  # as in existing indexes
    key = hashlib.blake2b(os.fsencode(repr(fields)), digest_size=16).digest()
    try:
        return Entry(key, stat_file(source).version)
    except UnreadableImageError as error:
        return Entry(key, "", problem=str(error))


def _read_missing(entries: dict[Source, Entry]) -> tuple[dict[Source, Entry], dict[Source, Entry]]:
    """Return the entries that the index had, and those whose files had to be read."""
    missing = [source for source, entry in entries.items() if not (entry.digest or entry.problem)]
    fresh = {
        source: _complete_entry(entries[source], source, content)
        for source, content in zip(missing, read_sources(missing), strict=True)
    }
    return {source: entry for source, entry in entries.items() if source not in fresh}, fresh


def _complete_entry(entry: Entry, source: Source, content: bytes | UnreadableImageError) -> Entry:
    if isinstance(content, UnreadableImageError):
        return entry._replace(problem=str(content))
    deep_kind = None
    with contextlib.suppress(Exception):  # Decoding reports a damaged header.
        deep_kind = find_deep_kind(content)
    digest = cache.compute_digest(content + source.box.encode())
    return entry._replace(digest=digest, deep_kind=deep_kind)
