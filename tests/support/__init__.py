"""Small real image files, and the command as users run it."""

import csv
import io
import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

COTEACH = [sys.executable, "-m", "coteach"]
COLOURS = [(200, 40, 40), (40, 180, 60), (50, 70, 210), (220, 200, 40)]
CLASSES = ["red", "green", "blue"]
DATA = Path(os.environ.get("COTEACH_BENCHMARK_DATA", "../shared/data")).absolute()
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the benchmark data is not here")


def make_image(kind, seed, size=(32, 32)):
    """A patchy image whose main colour is its class."""
    random = np.random.default_rng([kind, seed])
    patches = np.clip(COLOURS[kind % 4] + random.normal(0, 45, (4, 4, 3)), 0, 255)
    return Image.fromarray(patches.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def save_image(path, kind=0, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(kind, seed).save(path, "PNG")
    return path


def write_class_directories(root, per_class=40, wrong_every=5, classes=CLASSES, first_seed=0):
    """Returns the names of the images that are in the wrong directory."""
    planted = set()
    for kind in range(len(classes)):
        for number in range(per_class):
            wrong = wrong_every and number % wrong_every == 0
            name = f"{classes[(kind + 1) % len(classes) if wrong else kind]}/{kind}-{number}.png"
            save_image(root / name, kind, first_seed + number)
            planted |= {name} if wrong else set()
    return planted


def write_table(path, rows, header=("image", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_cli(*arguments, ok=True, cwd="."):
    """Run a command in this process. An exception that would print a traceback propagates."""
    from coteach.cli import run_command

    stdout, stderr = io.StringIO(), io.StringIO()
    with chdir(cwd), redirect_stdout(stdout), redirect_stderr(stderr):
        status = run_command(list(map(str, arguments)))
    assert (status == 0) == ok, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def run_cli_process(*arguments, ok=True, **options):
    """Run a command in a new process: for signals, resource limits, imports and the environment."""
    result = subprocess.run(
        [*COTEACH, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == ok, result.stderr
    return result


def format_flags(settings):
    def format_flag(name, value):
        name = name.replace("_", "-")
        return (
            f"--{name}"
            if value is True
            else f"--no-{name}"
            if value is False
            else f"--{name}={value}"
        )

    return [format_flag(*item) for item in settings.items()]


def wait_until(condition, process=None):
    for _ in range(24_000):
        if condition():
            return
        assert process is None or process.poll() is None, "the process ended first"
        time.sleep(0.005)
    raise AssertionError("timed out after 120 seconds")


def make_blobs(count=300, classes=3, wrong=0.2, width=16, seed=0, spread=1.5):
    """Features, noisy labels and true labels."""
    random = np.random.default_rng(seed)
    true = np.arange(count) % classes
    features = random.normal(0, spread, (classes, width))[true] + random.normal(size=(count, width))
    moved = (true + random.integers(1, classes, count)) % classes
    return features.astype(np.float32), np.where(random.random(count) < wrong, moved, true), true


def have_same_weights(first, second):
    return (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def make_network(trunk, width, channels, class_count, regulariser="nested", sigma=1, bias=True):
    from coteach.config.spec import ModelSpec
    from coteach.models.network import Network

    spec = ModelSpec("frozen", False, 1, class_count, channels, regulariser, sigma, 0, bias)
    return Network(spec, trunk, width)
