"""The SQLite history in which format 2 kept every decision of a user. It is never written."""

import contextlib
import itertools
import json
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from msgspec import structs

from coteach.cache import compute_digest
from coteach.decisions.corrections_file import CorrectionsFile
from coteach.decisions.decision import Decision, Key
from coteach.decisions.images import ImageIndex, get_project_path
from coteach.decisions.log import DecisionLog
from coteach.decisions.passed_table import compute_origin, compute_table_id
from coteach.decisions.table import open_corrections, parse_corrections
from coteach.errors import CoteachError, summarise_error
from coteach.files import hash_file
from coteach.progress import logger
from coteach.storage import schema
from coteach.storage.locations import find_run_log_path
from coteach.storage.migrations.images import map_stored_digests, read_run_images
from coteach.storage.record import Record

MAX_QUERY_PARAMETERS = 500
MIN_EXEMPLARS, MIN_EXEMPLAR_SHARE = 3, 0.8
_PASSED_SUFFIX = "#passed"


class _StoredDecision(Decision, frozen=True):
    exemplars: tuple[bytes, ...] = ()  # images that had the label `label`


class _Snapshot(msgspec.Struct):
    typed_names: list[str]
    rows: list[Decision]


def get_history_path() -> Path:
    default = platformdirs.user_data_path("coteach") / "history.sqlite"
    return Path(os.environ.get("COTEACH_HISTORY") or default).expanduser().absolute()


def find_withdrawn(digests: Iterable[bytes]) -> set[tuple[bytes, datetime | None]]:
    """The digest and time of each decision that was withdrawn, or whose row has been deleted from
    a run since. The files of other runs kept such a row, and it did not apply."""
    if not os.path.isfile(path := get_history_path()):
        return set()
    withdrawn, by_key = set(), defaultdict(set)
    for row in _read_decisions(path, digests):
        if row.action:
            by_key[row.key].add((row.digest, row.time))
        else:
            withdrawn |= by_key.pop(row.key, set())
    query = (
        "SELECT snapshots.path, content, file_digest FROM snapshots JOIN runs "
        "ON CAST(snapshots.path AS TEXT) = CAST(runs.path AS TEXT) || ? ORDER BY snapshots.rowid"
    )
    snapshots = {
        row[0]: row for row in _run_queries(path, [(query, [os.sep + schema.CORRECTIONS])])
    }
    for name, content, file_digest in snapshots.values():
        table = Path(os.fsdecode(name))
        if hash_file(table) not in (None, file_digest) and _is_earlier_run(table.parent):
            rows = parse_corrections(open_corrections(table))
            kept = {key for row in rows if row.action for key in (row.digest, row.image)}
            snapshot = _decode(path, content, _Snapshot)
            withdrawn |= {
                (row.digest, row.time)
                for typed_name, row in zip(snapshot.typed_names, snapshot.rows, strict=True)
                if row.action and kept.isdisjoint((row.digest, typed_name))
            }
    return withdrawn


def _is_earlier_run(directory: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((directory / schema.RECORD).read_bytes())["format_version"] <= 2)
    return False


def count_missing_rows(directory: Path, record: Record) -> int:
    """How many rows `import_history` would add. A history that cannot be read stops no run."""
    if not os.path.isfile(get_history_path()):
        return 0
    try:
        images = read_run_images(directory, record).index
        return len(
            _find_missing_rows(
                directory, record, images, DecisionLog(find_run_log_path(directory, record))
            )
        )
    except CoteachError as error:
        logger.warning(f"Warning: {error}.")
        return 0


def import_history(directory: Path, record: Record, file: CorrectionsFile) -> int:
    """Appends the history's decisions on a run's labels to its log, and returns how many."""
    if not os.path.isfile(path := get_history_path()):
        raise CoteachError(f"there is no history at {path}; set COTEACH_HISTORY to its path")
    log = DecisionLog(file.log.path)
    log.append(rows := _find_missing_rows(directory, record, file.images, log), [file.images.task])
    file.update()
    return len(rows)


def _find_missing_rows(
    directory: Path, record: Record, images: ImageIndex, log: DecisionLog
) -> list[Decision]:
    path, digests = get_history_path(), map_stored_digests(directory, images)
    if not record.data.has_images and "image" in record.data.columns:
        # Format 2 identified a row without an image by its table's absolute path.
        paths = (os.fsencode(f"{record.data.path}#{name}") for name in images.names)
        digests |= zip(map(compute_digest, paths), images.digests, strict=True)
    stored = _read_decisions(path, {*images.digests, *digests})
    withdrawn = {
        (digests.get(d, d), time) for d, time in find_withdrawn({d.digest for d in stored})
    }
    stored = [structs.replace(d, digest=digests.get(d.digest, d.digest)) for d in stored]
    # A run on renamed classes stored their new names as the labels that the data gave.
    old_names = {d.label: d.renamed_class for d in stored if d.renamed_class and d.action}
    classes = _follow_classes(stored, images)
    translated = (_translate_decision(d, images, classes, old_names) for d in stored if d.action)
    known, newest, rows = defaultdict(list), dict[Key, Decision](), []
    for decision in log.decisions.values():
        known[decision.digest, decision.time].append(decision)
    for decision in filter(None, translated):
        newest[decision.key] = decision
        if (decision.digest, decision.time) in withdrawn:
            same = known[decision.digest, decision.time]
            rows += [d.build_withdrawal() for d in same if d.id not in log.withdrawn_ids]
    rows += [
        d
        for d in newest.values()
        if not known[d.digest, d.time] and (d.digest, d.time) not in withdrawn
    ]
    origins = _read_origins(path, log.path.parent) if rows and log.path else {}
    return [structs.replace(d, origin=origins.get((d.digest, d.time), "")) for d in rows]


def _follow_classes(stored: Iterable[_StoredDecision], images: ImageIndex) -> dict[str, str]:
    """The present name of each class whose exemplars still share a label. Classes that would be
    merged have none, unless one of them has given its name to the others."""
    names = {d.label: name for d in stored if (name := _find_exemplar_class(d, images))}
    counts, classes = Counter(names.values()), images.matcher.classes
    return {
        old: new
        for old, new in names.items()
        if counts[new] == 1 or old == new or (new in names and old not in classes)
    }


def _find_exemplar_class(decision: _StoredDecision, images: ImageIndex) -> str | None:
    """Empty if too few exemplars are here, and None if their labels differ."""
    rows = [found[0] for digest in decision.exemplars if (found := images.find_rows(digest))]
    if len(rows) < MIN_EXEMPLARS:
        return ""
    name, count = Counter(images.labels[row] for row in rows).most_common(1)[0]
    return name if count >= MIN_EXEMPLAR_SHARE * len(rows) else None


def _translate_decision(
    row: _StoredDecision,
    images: ImageIndex,
    classes: Mapping[str, str],
    old_names: Mapping[str, str],
) -> Decision | None:
    """Returns `row` as a decision on `images`, or None if it was made on other labels."""
    label = _find_exemplar_class(row, images)
    is_other_task = label is None or (label and row.label not in classes)
    if row.box or is_other_task or not images.has_same_column(row.column):
        return None
    given = images.find_classes(row.digest)

    def find_name(name: str) -> str:
        names = (classes.get(name), name, old_names.get(name))
        return next((found for n in names if n and (found := images.matcher.find_class(n))), name)

    label = row.label if row.renamed_class else label or find_name(row.label)
    answered = find_name(row.answered)
    is_rename_adopted = old_names.keys() & given and row.answered in old_names.values()
    if not (given & {answered, label, ""} or is_rename_adopted):
        return None
    fields = {name: getattr(row, name) for name in Decision.__struct_fields__}
    fields |= {"label": label, "answered": answered, "shown": find_name(row.shown)}
    return structs.replace(Decision(**fields), task=images.task.id, was_reviewed=True).assign_id()


def _read_decisions(path: Path, digests: Iterable[bytes]) -> list[_StoredDecision]:
    """Oldest first."""
    queries = (
        (f"SELECT time, id, record FROM decisions WHERE digest IN ({','.join('?' * len(c))})", c)
        for c in itertools.batched(digests, MAX_QUERY_PARAMETERS)
    )
    return [_decode(path, row[2], _StoredDecision) for row in sorted(_run_queries(path, queries))]


def _read_origins(path: Path, project: Path) -> dict[tuple[bytes, datetime | None], str]:
    """Returns the origins of passed tables' rows, so that passing one again adds nothing."""
    origins: dict[tuple[bytes, datetime | None], str] = {}
    for name, content in _run_queries(path, [("SELECT path, content FROM snapshots", ())]):
        if (table := os.fsdecode(name)).endswith(_PASSED_SUFFIX):
            snapshot, table = _decode(path, content, _Snapshot), table.removesuffix(_PASSED_SUFFIX)
            pairs = zip(snapshot.typed_names, snapshot.rows, strict=True)
            typed = [Decision(typed_name, row.label) for typed_name, row in pairs]
            relative_path = get_project_path(table, project) if os.path.isabs(table) else None
            table_id = compute_table_id(typed, relative_path)
            origins |= {
                (row.digest, row.time): compute_origin(table_id, typed_row)
                for typed_row, row in zip(typed, snapshot.rows, strict=True)
            }
    return origins


def _run_queries(path: Path, queries: Iterable[tuple[str, Any]]) -> list[Any]:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            return [row for query in queries for row in database.execute(*query)]
    except sqlite3.Error as error:
        raise CoteachError(f"cannot read the history {path}: {summarise_error(error)}") from error


def _decode[Value](path: Path, content: bytes, kind: type[Value]) -> Value:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise CoteachError(f"cannot read the history {path}: {summarise_error(error)}") from error
