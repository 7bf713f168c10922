"""Where a run keeps its checkpoint, its metrics and the result of stage 1."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coteach import distributed
from coteach.errors import CoteachError
from coteach.files import write_file
from coteach.storage import schema
from coteach.storage.identity import build_mismatch_error, describe_difference
from coteach.training import checkpoints
from coteach.training.checkpoints import Groups

History = list[dict[str, Any]]


@dataclass(frozen=True)
class Store:
    """Saves nothing if `directory` is None. An identity holds all that a result depends on."""

    directory: Path | None = None
    identity: dict[str, Any] = field(default_factory=dict)
    stage1_identity: dict[str, Any] = field(default_factory=dict)
    stage1_directories: tuple[Path, ...] = ()  # runs whose stage 1 may be reused
    stage1_required: bool = False
    format_version: int = schema.FORMAT_VERSION  # A resumed run keeps that of its checkpoint.

    def save_checkpoint(self, groups: Groups, metadata: dict[str, Any], history: History) -> None:
        assert self.directory is not None
        checkpoints.save_tensors(
            self.directory / schema.CHECKPOINT,
            groups,
            metadata | {"identity": self.identity, "format_version": self.format_version},
        )
        write_file(
            self.directory / schema.METRICS, "".join(f"{json.dumps(line)}\n" for line in history)
        )

    def load_checkpoint(self) -> tuple[Groups, dict[str, Any]] | None:
        if self.directory is None or not distributed.broadcast_object(
            (self.directory / schema.CHECKPOINT).exists()
        ):
            return None
        groups, metadata = checkpoints.load_tensors(self.directory / schema.CHECKPOINT)
        if difference := describe_difference(metadata["identity"], self.identity):
            raise build_mismatch_error(self.directory, difference)
        return groups, metadata

    def discard_other_checkpoint(self) -> None:
        assert self.directory is not None
        path = self.directory / schema.CHECKPOINT
        if path.exists() and describe_difference(
            checkpoints.read_metadata(path)["identity"], self.identity
        ):
            path.unlink()

    def describe_checkpoint(self) -> str:
        if self.directory is None or not (self.directory / schema.CHECKPOINT).exists():
            return ""
        return f" (the last good checkpoint is {self.directory / schema.CHECKPOINT})"

    def save_stage1(self, phase: str, groups: Groups, history: History) -> None:
        if self.directory is not None and distributed.get_rank() == 0:
            path = self.directory / schema.RESULTS / f"{phase}.safetensors"
            checkpoints.save_tensors(
                path,
                groups,
                {
                    "identity": self.stage1_identity,
                    "history": history,
                    "format_version": self.format_version,
                },
            )

    def find_stage1(self, phase: str) -> tuple[Groups, History] | None:
        for source_directory in self.stage1_directories:
            if (path := source_directory / f"{phase}.safetensors").is_file():
                difference = describe_difference(
                    checkpoints.read_metadata(path)["identity"], self.stage1_identity
                )
                if not difference:
                    groups, metadata = checkpoints.load_tensors(path)
                    self.save_stage1(phase, groups, metadata["history"])
                    return groups, metadata["history"]
                if self.stage1_required:
                    raise CoteachError(
                        f"stage 1 of {source_directory} does not fit this run: {difference}"
                    )
        return None
