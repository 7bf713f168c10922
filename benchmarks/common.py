"""The benchmark data, timing of whole processes, and tables."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import coteach
from coteach.config.readouts import OUTPUT
from coteach.config.runtime import resolve_runtime
from coteach.config.settings import QUALITIES
from coteach.data.dataset import Dataset, build_dataset
from coteach.data.listing import ReadOptions
from coteach.data.readers import read_listing
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.files import write_atomically
from coteach.pipeline.reference import ReferenceRun

DATA = Path(os.environ.get("COTEACH_BENCHMARK_DATA", "../shared/data")).absolute()
RESULTS = Path("results").absolute()
COTEACH = [sys.executable, "-m", "coteach"]
PEER = [sys.executable, Path(__file__).with_name("peer.py")]


@contextlib.contextmanager
def enter_scratch_project() -> Iterator[Path]:
    """A temporary working directory, so that simulated decisions reach no real project."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield Path(directory)


@dataclass(frozen=True)
class Column:
    """One column of labels. `clean` is the answer key, which only scoring reads."""

    directory: Path
    name: str

    def get_path(self, split: str) -> Path:
        return next(self.directory.glob(f"{split}.*"))

    def read(self, split: str, name: str | None = None) -> Dataset:
        return build_dataset(read_listing(self.get_path(split), ReadOptions(name or self.name)), {})

    def read_labels(self, split: str = "train") -> np.ndarray:
        return self.read(split).train.labels

    def read_true_labels(self, split: str = "train") -> np.ndarray:
        return self.read(split, "clean").train.labels

    def load_features(
        self,
        split: str,
        backbone: tuple[str, int] = QUALITIES["default"],
        readouts: Sequence[str] = (OUTPUT,),
    ) -> np.ndarray:
        """`backbone` is a name and an image size."""
        frozen = load_frozen_backbone(*backbone).select_readouts(readouts)
        return extract_features(self.read(split).train.sources, frozen).values

    def load_run_features(self, split: str, directory: Path) -> np.ndarray:
        extractor, rows = (
            ReferenceRun.load(directory).load_extractor(resolve_runtime(), ()),
            self.read(split).train,
        )
        return extractor.extract_features(rows.sources).values

    def load_run(self, directory: Path | None = None) -> coteach.Run:
        """A default run on the training split. It is made unless `directory` has one."""
        directory = directory or RESULTS / "runs" / str(self)
        if (directory / "run.json").exists():
            return coteach.load(directory)
        return coteach.train(
            self.get_path("train"), directory, label_column=self.name, history=False
        )

    def __str__(self) -> str:
        return f"{self.directory.name} {self.name}"


def parse_column(spec: str) -> Column:
    directory, name = spec.split(":")
    return Column(
        write_subset(directory) if directory.endswith("-5000") else DATA / directory, name
    )


NOISY = [
    *("cifar10n:aggregate", "cifar10n:random1", "cifar10n:worst", "cifar100:noisy"),
    *("clothing:uniform", "clothing:lookalike"),
]
END_TO_END = ["clothing:lookalike", "signs:lookalike", "cifar10n-5000:worst", "cifar100-5000:noisy"]
CLEAN = ["cifar10n:clean", "cifar100:clean", "clothing:clean"]


def write_subset(name: str) -> Path:
    """The first 5,000 training and 2,000 test images."""
    import pyarrow.parquet as pq

    directory = RESULTS / name
    directory.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", 5000), ("test", 2000)):
        if (directory / f"{split}.parquet").exists():
            continue
        table = pq.read_table(DATA / name.removesuffix("-5000") / f"{split}.parquet").slice(0, rows)
        with write_atomically(directory / f"{split}.parquet") as path:
            pq.write_table(table, path, row_group_size=1000)
    return directory


class Timing(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


# A child's peak memory starts from its parent's, so a bare interpreter stands between them.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
open(sys.argv[1], "w").write(f"{time.perf_counter() - started} {megabytes}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def time_process(command: Sequence[object], check: bool = True, **environment: object) -> Timing:
    """Run a whole process, with nothing else running."""
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, command)],
            capture_output=True,
            text=True,
            env=os.environ | {name: str(value) for name, value in environment.items()},
        )
        if check and done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr}")
        return Timing(*map(float, figures.read().split()), done.stdout)


def time_peer(train: Path, test: Path, labels: Path, *flags: object) -> Timing:
    """The peer's whole process, less the seconds that it spends on the `test` images."""
    timing = time_process([*PEER, train, "--test", test, "--labels", labels, *flags])
    return timing._replace(seconds=timing.seconds - float(timing.output))


class Stopwatch:
    def __enter__(self) -> "Stopwatch":
        self.started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self.started


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time as each is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        cells = (
            f"{cell:.1f}" if isinstance(cell, float | np.floating) else str(cell) for cell in row
        )
        print("| " + " | ".join("" if cell == "nan" else cell for cell in cells) + " |", flush=True)
