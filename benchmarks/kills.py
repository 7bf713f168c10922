"""`kill -9` at random moments in train, review and export, and a count of what was lost."""

import contextlib
import http.client
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.request import Request, urlopen

import coteach
from benchmarks.common import COTEACH, enter_scratch_project, print_table, time_process
from coteach import progress
from coteach.api.demo import write_digits
from coteach.storage.project import open_run_corrections
from coteach.storage.reading import read_record

KILLS = {"train": 30, "review": 40, "export": 30}
SMALL = {"backbone": "test_vit", "pretrained": False, "image_size": 32}
FLAGS = ["--backbone=test_vit", "--no-pretrained", "--image-size=32"]


def run_and_kill(command: list[object], after: float) -> bool:
    process = subprocess.Popen(
        [*COTEACH, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(after)
    process.kill()
    return process.wait() < 0


def kill_train(work_directory: Path, run: Path, seconds: float) -> bool | None:
    """Whether anything was lost, or None if the command finished before the kill."""
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        os.environ["COTEACH_CACHE"], out = directory, Path(directory, "run")
        # The first part of the time goes on imports, where a kill proves nothing.
        if not run_and_kill(
            ["train", work_directory / "digits", "--out", out, *FLAGS],
            random.uniform(0.5, 1) * seconds,
        ):
            return None
        if not (out / "run.json").exists() and not (out / "unfinished/ready").exists():
            coteach.train(work_directory / "digits", out, **SMALL)
        coteach.load(out).export(Path(directory, "model.onnx"))  # It verifies the graph.
        return any(
            (out / name).read_bytes() != (run / name).read_bytes()
            for name in ("model.safetensors", "labels.csv")
        )


def read_labels(run: Path) -> dict[str, str]:
    return {
        d.image: d.label
        for d in open_run_corrections(run, read_record(run)).resolve().latest.values()
    }


@contextlib.contextmanager
def start_review(run: Path) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The server, and its address."""
    command = [*COTEACH, "review", str(run), "--no-browser", "--port=0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **output) as server:
        try:
            yield server, server.stdout.readline().split()[-1]
        finally:
            server.kill()


def kill_review(_: Path, run: Path, __: float) -> bool | None:
    loaded, labels = coteach.load(run), read_labels(run)
    with start_review(run) as (server, address):
        identity = json.load(urlopen(f"{address}api/overview"))["run"]
        threading.Timer(random.uniform(0, 0.2), server.kill).start()
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                image = loaded.findings.get_cell("image", random.randrange(len(loaded.findings)))
                choice = {"image": image, "action": "label", "label": random.choice(loaded.classes)}
                labels.pop(image, None)  # Until it is acknowledged, either label is right.
                body, headers = {"choices": [choice]}, {"Content-Type": "application/json"}
                url = f"{address}api/{identity}/decisions"
                if json.load(urlopen(Request(url, json.dumps(body).encode(), headers)))[
                    "saved_count"
                ]:
                    labels[image] = choice["label"]
    return not labels.items() <= read_labels(run).items()


def kill_export(work_directory: Path, run: Path, seconds: float) -> bool | None:
    if not run_and_kill(
        ["export", run, "--out", work_directory / "model.onnx"], random.uniform(0.6, 1) * seconds
    ):
        return None
    return (work_directory / "model.onnx").read_bytes() != (run / "model.onnx").read_bytes()


def main(work_directory: Path) -> None:
    random.seed(0)
    write_digits(work_directory / "digits")
    run = work_directory / "run"
    seconds = {
        "train": time_process(
            [*COTEACH, "train", work_directory / "digits", "--out", run, *FLAGS],
            COTEACH_CACHE=work_directory / "cache",
        ).seconds,
        "export": time_process(
            [*COTEACH, "export", run, "--out", work_directory / "model.onnx"]
        ).seconds,
    }
    rows = []
    for trial in (kill_train, kill_review, kill_export):
        outcomes, name = [], trial.__name__.removeprefix("kill_")
        while len(outcomes) < KILLS[name]:
            if (lost := trial(work_directory, run, seconds.get(name, 0))) is not None:
                outcomes.append(lost)
        rows.append([f"`{name}`", len(outcomes), sum(outcomes)])
    print_table(["Command", "Kills", "That lost anything"], rows)
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    with enter_scratch_project() as work_directory, progress.suppress_messages():
        main(work_directory)
