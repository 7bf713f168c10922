"""A student's job: the teacher's run again, on the same features, with a small network."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coteach.config.student import build_student_settings
from coteach.errors import CoteachError, format_parameter
from coteach.files import expand_path
from coteach.pipeline.job import Job
from coteach.pipeline.planning.planner import RunOrigin
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.read import Data
from coteach.pipeline.repeat import resolve_repetition
from coteach.storage import schema
from coteach.storage.locations import find_data_path
from coteach.storage.plan import read_plan


def build_student_job(
    teacher: Predictor,
    out: str | Path | None,
    unlabelled: Data | None,
    overwrite: bool,
    log_path: Path | None,
    overrides: Mapping[str, Any],
) -> Job:
    start_time, directory, record = time.monotonic(), teacher.directory, teacher.record
    out = expand_path(out) if out else None
    if out and out.resolve() == directory.resolve():
        raise CoteachError(f"{format_parameter('out')} would replace the teacher")
    settings = replace(
        build_student_settings(record.given_settings, overrides),
        image_directory=record.settings.get("image_directory"),
        multi_label=record.is_multi_label or record.given_settings.get("multi_label"),
        decisions=str(log_path) if log_path else None,
    )
    data = find_data_path(directory, record)
    repetition = resolve_repetition(
        data, directory / schema.RECORD, settings, {"decisions": settings.decisions}
    )
    has_plan = teacher.spec.mode == "frozen" or record.first_pass_size
    origin = RunOrigin(start_time, read_plan(directory, record) if has_plan else None, True)
    job = Job(data, repetition.settings, origin, out, overwrite, repetition.corrections)
    return replace(job, teacher=teacher, unlabelled=unlabelled)
