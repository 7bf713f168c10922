"""Repeats a run's command in a subprocess."""

import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coteach.decisions.log import find_log_path
from coteach.errors import CoteachError
from coteach.report.summary import format_flag
from coteach.storage import schema
from coteach.storage.record import Record


class Retraining:
    """A subprocess that writes a new run beside the old one, which it leaves unchanged."""

    def __init__(
        self,
        directory: Path,
        record: Record,
        locate_path: Callable[[str], str],
        log_path: Path | None,
    ) -> None:
        if reason := find_obstacle(record):
            raise CoteachError(reason)
        self.directory = _find_free_directory(directory)
        self._epoch_count = _count_epochs(directory)
        self._start_time, self._messages = time.monotonic(), ["Starting."]
        arguments = _build_arguments(directory, record, locate_path, log_path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "coteach", *arguments, f"--out={self.directory}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()

    def get_status(self) -> dict[str, Any]:
        """Return the progress, in which `state` is running, failed or finished."""
        state = "running" if self._reader.is_alive() else "failed"
        epoch_count = _count_epochs(self.directory)
        return {
            "state": "finished" if state == "failed" and not self._process.returncode else state,
            "message": self._messages[-1].removeprefix("error: "),
            "seconds": round(time.monotonic() - self._start_time),
            "epochs": (min(epoch_count, self._epoch_count), self._epoch_count),
        }

    def cancel(self) -> None:
        self._process.terminate()
        self._reader.join()

    def _read_messages(self) -> None:
        with self._process as process:
            self._messages += filter(None, map(str.strip, process.stderr or ()))
        if process.returncode < 0:
            self._messages.append(f"It was stopped by signal {-process.returncode}.")


def find_obstacle(record: Record) -> str | None:
    """Return the reason why the run cannot be retrained, or None."""
    if record.model or (record.audit and record.audit.features):
        return None
    return "this audit used your own arrays, so repeat its command yourself"


def _build_arguments(
    directory: Path, record: Record, locate_path: Callable[[str], str], log_path: Path | None
) -> list[str]:
    settings = dict(record.given_settings)
    settings.pop("decisions", None)
    if log_path != find_log_path():
        settings["decisions"] = log_path
    if "backbone" in settings:  # Resolved paths are valid from any working directory.
        features = record.audit.features if record.audit and not record.model else None
        backbone = features.backbone if features else record.settings["backbone"]
        settings["backbone"] = locate_path(backbone)
    if settings.get("audit_backbone"):
        settings["audit_backbone"] = locate_path(record.settings["audit_backbone"])
    if "cascade" in settings and record.cascade:
        settings["cascade"] = locate_path(record.cascade)
    if settings.get("image_directory"):
        settings["image_directory"] = locate_path(record.settings["image_directory"])
    if record.audit and record.audit.reference_run:
        settings["reference_run"] = locate_path(record.audit.reference_run)
    if (corrections := directory / schema.CORRECTIONS).exists():
        settings["corrections"] = corrections
    settings["config"] = directory / schema.RECORD  # for its plan of the features
    flags = itertools.starmap(format_flag, settings.items())
    return ["train" if record.model else "audit", locate_path(record.data.path), *flags]


def _find_free_directory(directory: Path) -> Path:
    """Return the first unused sibling in the sequence `photos`, `photos-2`, `photos-3`."""
    stem = re.sub(r"-\d+$", "", directory.name)
    stem = stem if stem and directory.with_name(stem).is_dir() else directory.name
    numbered = (directory.with_name(f"{stem}-{number}") for number in itertools.count(2))
    return next(path for path in numbered if not path.exists())


def _count_epochs(directory: Path) -> int:
    try:
        return (directory / schema.METRICS).read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0
