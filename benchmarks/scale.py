"""Time and memory at ten times the rows. Arguments select parts: fits, files, recipe."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from benchmarks import peer
from benchmarks.common import COTEACH, DATA, print_table, time_process
from benchmarks.gpu_data import write_photos, write_random_weights, write_table

Rows = Iterator[list[object]]

SELF = [sys.executable, "-m", "benchmarks.scale"]
FITS = [
    ("coteach", 100_000, 14),
    ("coteach", 1_000_000, 14),
    ("peer", 1_000_000, 14),
    ("coteach", 5_000_000, 14),
    ("coteach", 200_000, 1000),
]


def time_fit(tool: str, rows: int, classes: int) -> None:
    """Fit on clustered synthetic features, and print the seconds and the flags' F1."""
    random = np.random.default_rng(0)
    true = random.integers(classes, size=rows)
    centres = 0.2 * random.standard_normal((classes, 384), np.float32)
    features = np.empty((rows, 384), np.float16)  # as a run holds them
    for block in np.array_split(np.arange(rows), 1 + rows // 10_000):
        features[block] = centres[true[block]] + random.standard_normal((len(block), 384), "f")
    labels = np.where(random.random(rows) < 0.3, random.integers(classes, size=rows), true)
    started = time.perf_counter()
    if tool == "peer":
        normalised = peer.normalise_features(features, features.mean(0, dtype=np.float32))
        flags = peer.fit_models(normalised, labels, 0)[1].get_label_issues()["is_label_issue"]
    else:
        from coteach import CoTeachingClassifier

        flags = CoTeachingClassifier().fit(features, labels).suspect_
    print(time.perf_counter() - started, 100 * f1_score(labels != true, flags))


def time_first_steps(table: str) -> None:
    """Fine-tune until the third step, and print the seconds until the first."""
    started = time.perf_counter()
    import coteach
    from coteach.training.optimizers import Optimizer

    step, times = Optimizer.step, []

    def record_step(*arguments: object) -> None:
        times.append(time.perf_counter() - started)
        if len(times) == 3:
            raise KeyboardInterrupt
        step(*arguments)

    Optimizer.step = record_step
    with contextlib.suppress(KeyboardInterrupt):
        coteach.train(table, f"{table}.run", recipe="clothing1m", batch_size=16)
    print(times[0])


def measure_fits(_: Path) -> Rows:
    for tool, count, classes in FITS:
        timing = time_process([*SELF, "fit", tool, count, classes])
        seconds, f1 = map(float, timing.output.split())
        name = f"{tool}: {count:,} rows, {classes:,} classes (F1 {f1:.1f})"
        yield [name, seconds, round(timing.peak_mb)]


def measure_files(work_directory: Path) -> Rows:
    """Generated JPEG files and a tiny backbone, which leaves all but the features' own cost."""
    paths, labels = write_photos(work_directory / "photos", 200_000)
    weights = write_random_weights(work_directory, "test_vit")
    for count in (100, 20_000, 200_000):  # The first converts the backbone.
        table = write_table(work_directory / f"files-{count}.csv", paths[:count], labels)
        command = [*COTEACH, "train", table, "--backbone", weights, "--image-size", 32]
        timing = time_process(
            [*command, "--out", table.with_suffix("")], COTEACH_CACHE=work_directory / "cache"
        )
        shutil.rmtree(work_directory / "cache/features")
        yield [f"`train`, with its report: {count:,} files", timing.seconds, round(timing.peak_mb)]


def measure_recipe(work_directory: Path) -> Rows:
    # A thousand links to one directory of a thousand photos make a million paths.
    photos = sorted(os.listdir(DATA / "clothing/images"))[:1000]
    for number in range(1000):
        (work_directory / f"images-{number}").symlink_to(DATA / "clothing/images")
    for count in (10_000, 1_000_000):
        lines = (f"images-{n // 1000}/{photos[n % 1000]},class {n % 14}\n" for n in range(count))
        (table := work_directory / f"{count}.csv").write_text("image,label\n" + "".join(lines))
        timing = time_process([*SELF, "first-steps", table])
        yield [
            f"the `clothing1m` recipe to its first step: {count:,} images",
            float(timing.output),
            round(timing.peak_mb),
        ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:
        time_fit(sys.argv[2], *map(int, sys.argv[3:]))
    elif sys.argv[1:2] == ["first-steps"]:
        time_first_steps(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as directory:
            parts = {"fits": measure_fits, "files": measure_files, "recipe": measure_recipe}
            rows = (row for name in sys.argv[1:] or parts for row in parts[name](Path(directory)))
            print_table(["", "Seconds", "Peak MB"], rows)
