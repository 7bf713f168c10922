"""Reads a run's `run.json`, in any released format."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from coteach.errors import CoteachError, summarise_error
from coteach.storage import schema
from coteach.storage.directory import finish_publishing
from coteach.storage.migrations.record import migrate_record
from coteach.storage.record import Record


def read_record(directory: Path) -> Record:
    if not directory.is_dir():
        cause = "it is a file" if directory.exists() else "it does not exist"
        raise CoteachError(f"{directory} is not a run directory: {cause}")
    finish_publishing(directory)
    path = directory / schema.RECORD
    if not path.is_file():
        if (directory / schema.WORK).exists():
            raise CoteachError(f"{directory} is unfinished; repeat its train command to resume")
        raise CoteachError(f"{directory} is not a run directory: it has no {schema.RECORD}")
    return parse_record(path.read_bytes(), path)


def check_unchanged(directory: Path, record: Record) -> None:
    if read_record(directory) != record:
        raise CoteachError(f"{directory} has been overwritten by another run; load it again")


def parse_record(content: bytes, path: Path) -> Record:
    try:
        stored = json.loads(content)
        version = msgspec.convert(stored["format_version"], Annotated[int, Meta(ge=1)])
        if version <= schema.FORMAT_VERSION:
            return msgspec.convert(migrate_record(stored), Record)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else summarise_error(error)
        raise CoteachError(f"{path} is damaged: {cause}") from error
    raise CoteachError(
        f"{path} has format version {version}, and this coteach reads up to "
        f"{schema.FORMAT_VERSION}; upgrade coteach"
    )
