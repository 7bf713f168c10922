"""A training run's locked directory, and the files that it resumes from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from coteach.config.settings import Settings
from coteach.data.listing import Listing
from coteach.errors import CoteachError, format_parameter
from coteach.methods import get_method, two_stage
from coteach.storage import schema
from coteach.storage.directory import check_outside_data, get_default_directory, lock_run_directory
from coteach.storage.identity import build_identity
from coteach.storage.migrations.checkpoints import get_checkpoint_version
from coteach.training.checkpoints import read_metadata
from coteach.training.store import Store


@dataclass(frozen=True)
class Workspace:
    directory: Path
    stage1_directory: Path | None
    may_discard_checkpoint: bool
    format_version: int  # of the checkpoint or the stage-1 files that the run continues

    def attach_store(self, store: Store) -> Store:
        store = replace(store, format_version=self.format_version)
        if self.may_discard_checkpoint:
            store.discard_other_checkpoint()
        if self.stage1_directory is None:
            return store
        return replace(store, stage1_directories=(self.stage1_directory,), stage1_required=True)


@contextlib.contextmanager
def open_workspace(
    listing: Listing,
    settings: Settings,
    out: Path | None,
    stage1: Path | None,
    overwrite: bool,
    default: Path | None = None,
) -> Iterator[Workspace]:
    get_method(settings.method)  # An unknown name must fail before the directory is touched.
    check_outside_data(listing.path, out)
    default = default or get_default_directory(listing.path)
    stage1_directory = _find_stage1_directory(stage1, out or default, settings) if stage1 else None
    identity = build_identity(settings, str(listing.path))
    with lock_run_directory(out, default, identity, overwrite) as directory:
        # Heads retrain in seconds, so in a default directory a stale checkpoint is no error.
        may_discard = overwrite or (out is None and settings.mode == "frozen")
        paths = [
            *(() if may_discard else directory.glob(schema.CHECKPOINT)),
            *(stage1_directory.glob(schema.STAGE1) if stage1_directory else ()),
        ]
        versions = (get_checkpoint_version(read_metadata(path)) for path in paths)
        version = min(versions, default=schema.FORMAT_VERSION)
        yield Workspace(directory, stage1_directory, may_discard, version)


def _find_stage1_directory(run: Path, out: Path, settings: Settings) -> Path:
    if not issubclass(get_method(settings.method), two_stage.CrossEntropy):
        raise CoteachError(f"the method {settings.method} has no stage 1 to start from")
    if run.resolve() == out.resolve() and not (run / schema.RECORD).exists():
        raise CoteachError(
            f"restarting in {run} would discard its stage 1; "
            f"choose another {format_parameter('out')}"
        )
    for directory in (run, run / schema.RESULTS):
        if any(directory.glob(schema.STAGE1)):
            return directory
    raise CoteachError(f"{run} holds no finished stage 1")
