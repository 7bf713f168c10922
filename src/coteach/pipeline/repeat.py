"""What a repeated run takes from the `run.json` that is its `config`, besides the settings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from coteach.config.settings import Settings
from coteach.decisions.log import find_log_path
from coteach.features.plan import FeaturePlan
from coteach.files import expand_path
from coteach.storage import schema
from coteach.storage.locations import find_data_path, find_relocation, find_run_log_path
from coteach.storage.plan import read_plan
from coteach.storage.project import try_read_record
from coteach.storage.record import Record


class Repetition(NamedTuple):
    settings: Settings
    corrections: Path | None = None  # of a run without history, which are in no log
    reference_run: str | None = None
    record: Record | None = None  # None unless `data` is that of the run
    plan: FeaturePlan | None = None


def resolve_repetition(
    data: object, config: str | Path | None, settings: Settings, overrides: Mapping[str, Any]
) -> Repetition:
    """On the run's own data it is repeated in its project, from any working directory."""
    if overrides.get("decisions") and overrides.get("history") is None and config:
        settings = replace(settings, history=True)
    path = expand_path(config) if config else None
    record = try_read_record(path.parent) if path and path.name == schema.RECORD else None
    if not (path and record and isinstance(data, str | os.PathLike)):
        return Repetition(settings)
    directory, own_data = path.parent, find_data_path(path.parent, record)
    if os.path.realpath(data) != os.path.realpath(own_data):
        return Repetition(settings)
    if not overrides.get("decisions"):
        log_path = find_run_log_path(directory, record)
        settings = replace(
            settings, decisions=None if log_path == find_log_path() else str(log_path)
        )
    corrections = directory / schema.CORRECTIONS
    reference = record.audit.reference_run if record.audit else None
    return Repetition(
        settings,
        corrections if not settings.history and corrections.exists() else None,
        reference and find_relocation(directory, record).locate_path(reference),
        record,
        read_plan(directory, record) if record.first_pass_size else None,
    )
