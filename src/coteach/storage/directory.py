"""Locking a run directory, and publishing a run's results atomically."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from coteach.data.sources import archives
from coteach.data.sources.paths import (
    DataPath,
    is_inside,
)
from coteach.errors import CoteachError, format_parameter
from coteach.files import write_file
from coteach.storage import schema
from coteach.storage.identity import build_mismatch_error, describe_difference
from coteach.storage.migrations import PLAN_FILES

_GENERIC_TABLE_NAMES = {"train", "labels", "images", "metadata", "data"}
# A new run's results replace all of these. The user's corrections are not among them.
_REPLACED = [schema.LABELS, schema.DUPLICATES, schema.SAMPLES, schema.REPORT, schema.STAGE1]
_REPLACED += [schema.AUDITOR, schema.ANNOTATORS, schema.WEIGHTS, schema.GRAPH, schema.GRAPH_DATA]
_REPLACED += [schema.PLAN, schema.NOVELTY, *PLAN_FILES, schema.APPLIED_DECISIONS]
_REPLACED += [schema.SEARCH_INDEX, schema.DROPPED, schema.TAGS, schema.TAG_FINDINGS]
_WRITTEN = [*_REPLACED, schema.SKIPPED, schema.IMAGES, schema.RECORD]


def get_default_directory(data: DataPath) -> Path:
    data = data.resolve()
    name = data.name
    if data.is_file() or name.lower().endswith(archives.SUFFIXES):
        stem = data.stem.partition("{")[0].rstrip("-_.") or "data"  # without a range of shards
        name = data.parent.name if stem.lower() in _GENERIC_TABLE_NAMES else stem
    is_in_data = isinstance(data, Path) and Path.cwd().is_relative_to(data)
    return Path(str(data.parent) if is_in_data else "") / "runs" / (name or "run")


def check_outside_data(data: DataPath, out: Path | None) -> None:
    data = data.resolve()
    if out and (is_inside(out.resolve(), data) or data == out.resolve() / schema.LABELS):
        raise CoteachError(
            f"{format_parameter('out', str(out))} would write into the data; "
            "choose a directory outside it"
        )


@contextlib.contextmanager
def lock_run_directory(
    out: Path | None, default: Path, identity: dict[str, Any], overwrite: bool
) -> Iterator[Path]:
    """Lock `out`, or else the first of `default`, `default`-2… that is free or is this run's."""
    numbered = (default if n == 1 else Path(f"{default}-{n}") for n in itertools.count(1))
    if overwrite and not out:
        raise CoteachError(f"{format_parameter('overwrite', True)} needs {format_parameter('out')}")
    for directory in [out] if out else numbered:
        if directory.exists() and not directory.is_dir():
            if out:
                raise CoteachError(f"{directory} is a file, not a directory for the run")
            continue
        created = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / schema.LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if out:
                raise CoteachError(f"another run is training in {directory}") from None
            continue
        try:
            if conflict := _check_directory(directory, identity, overwrite):
                if out:
                    raise conflict
                continue
            write_file(directory / schema.STARTED, json.dumps(identity))
            yield directory
            return
        finally:
            _release_directory(directory, lock, created)


def publish_results(directory: Path) -> None:
    """Commits the results by one rename. Any later reader can finish moving the files."""
    results = directory / schema.RESULTS
    stale = [
        path.name
        for pattern in _REPLACED
        for path in directory.glob(pattern)
        if not (results / path.name).exists()
    ]
    write_file(results / ".stale", json.dumps(stale))
    results.rename(directory / schema.READY)
    finish_publishing(directory)


def finish_publishing(directory: Path) -> None:
    ready = directory / schema.READY
    if not ready.is_dir():
        return
    with contextlib.suppress(FileNotFoundError):  # Another process has just done the same.
        if (ready / schema.RECORD).exists():
            for name in json.loads((ready / ".stale").read_bytes()):
                if any(Path(name).match(pattern) for pattern in _REPLACED):
                    (directory / Path(name).name).unlink(missing_ok=True)
            (directory / schema.CHECKPOINT).unlink(missing_ok=True)
            for path in sorted(ready.glob("[!.]*"), key=lambda path: path.name == schema.RECORD):
                if path.name != schema.CORRECTIONS:
                    path.replace(directory / path.name)
    shutil.rmtree(directory / schema.WORK, ignore_errors=True)


def _check_directory(
    directory: Path, identity: dict[str, Any], overwrite: bool
) -> CoteachError | None:
    finish_publishing(directory)
    hint = f"choose another {format_parameter('out')}"
    finished, started = _has_run_record(directory), (directory / schema.STARTED).exists()
    if finished and not overwrite:
        return CoteachError(
            f"{directory} holds a finished run; pass "
            f"{format_parameter('overwrite', True)} or another {format_parameter('out')}"
        )
    collisions = [path.name for pattern in _WRITTEN for path in directory.glob(pattern)]
    if not started and (directory / schema.METRICS).exists():  # An unfinished run has one too.
        collisions.append(schema.METRICS)
    if collisions and not finished:
        return CoteachError(f"{directory} is not a run, yet holds {collisions[0]}; {hint}")
    if started and (directory / schema.CHECKPOINT).exists():
        change = describe_difference(
            json.loads((directory / schema.STARTED).read_bytes()), identity
        )
        if not change:
            return None
        if not overwrite:
            return build_mismatch_error(directory, change)
    if started:
        shutil.rmtree(directory / schema.WORK)
    elif any(path.name[0] != "." for path in (directory / schema.WORK).glob("*")) and not finished:
        return CoteachError(f"{directory} is not a run, yet holds {schema.WORK}/; {hint}")
    return None


def _has_run_record(directory: Path) -> bool:
    """A run whose `run.json` is damaged is known by the other files that every run has."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return "coteach" in json.loads((directory / schema.RECORD).read_bytes())["versions"]
    return all(
        (directory / name).exists() for name in (schema.RECORD, schema.WEIGHTS, schema.SKIPPED)
    )


def _release_directory(directory: Path, lock: filelock.BaseFileLock, created: list[Path]) -> None:
    """A run that stopped before its first checkpoint leaves nothing behind."""
    if (directory / schema.STARTED).exists() and not any(
        (directory / name).exists() for name in (schema.CHECKPOINT, schema.READY)
    ):
        shutil.rmtree(directory / schema.WORK, ignore_errors=True)
    lock.release()
    with contextlib.suppress(OSError):
        if created and {path.name for path in directory.iterdir()} <= {schema.LOCK}:
            (directory / schema.LOCK).unlink(missing_ok=True)
            for path in created:
                path.rmdir()
