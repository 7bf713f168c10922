"""Kills, full disks and damage. `benchmarks/kills.py` is the longer form."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from support import (
    COTEACH,
    format_flags,
    have_same_weights,
    run_cli,
    run_cli_process,
    save_image,
    wait_until,
)
from support.fuzzing import TARGETS

import coteach
from coteach.storage import directory as run_directory


def start_command(*arguments):
    return subprocess.Popen(
        [*COTEACH, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_same_command_resumes_after_ctrl_c_and_kill_9(photos, finetune, tmp_path):
    settings = finetune | {"epochs": 12, "stage2_epochs": 40}
    command, metrics = (
        ["train", photos, "--out", tmp_path / "run", *format_flags(settings)],
        tmp_path / "run/metrics.jsonl",
    )
    random = np.random.default_rng(0)
    for stop, phase in (
        (signal.SIGINT, "stage1-1"),
        (signal.SIGKILL, "stage1-2"),
        (signal.SIGKILL, "stage2"),
    ):
        process = start_command(*command)
        wait_until(lambda phase=phase: metrics.exists() and phase in metrics.read_text(), process)
        time.sleep(random.uniform(0, 0.05))
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode != 0
        with pytest.raises(coteach.CoteachError, match="unfinished"):
            coteach.load(tmp_path / "run")
    assert "Resuming" in run_cli(*command).stderr
    assert have_same_weights(
        tmp_path / "run", coteach.train(photos, tmp_path / "unbroken", **settings).directory
    )


def test_a_run_that_dies_while_replacing_another_is_whole_when_opened(
    run, photos, tiny, monkeypatch
):
    def move_one_file_and_die(directory):
        if (ready := directory / "unfinished/ready").exists():
            (ready / "model.onnx").replace(directory / "model.onnx")
            raise KeyboardInterrupt

    monkeypatch.setattr(run_directory, "finish_publishing", move_one_file_and_die)
    with pytest.raises(KeyboardInterrupt):
        coteach.train(photos, run, overwrite=True, seed=5, **tiny)
    opened = coteach.load(run)
    assert (
        opened.record.settings["seed"] == 5
        and opened.predict(photos / "red/0-1.png")[0].label == "red"
    )


def test_a_full_disk_loses_nothing(photos, tiny, finished_run, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    command = ["train", photos, "--out", tmp_path / "run", *format_flags(tiny)]
    assert (
        "File too large" in run_cli_process(*command, ok=False, preexec_fn=limit_file_size).stderr
    )
    assert not (tmp_path / "run/run.json").exists()
    run_cli(*command)
    assert have_same_weights(tmp_path / "run", finished_run)
    (tmp_path / "m.onnx").write_text("the last export")
    run_cli(
        "export", finished_run, "--out", tmp_path / "m.onnx", ok=False, preexec_fn=limit_file_size
    )
    assert (tmp_path / "m.onnx").read_text() == "the last export" and not list(
        tmp_path.rglob("*.tmp")
    )


@pytest.fixture
def private_cache(finished_run, tmp_path, monkeypatch):
    """A cache that a test may damage. It has a copy of the converted backbones, and no features."""
    shared, root = Path(os.environ["COTEACH_CACHE"]), tmp_path / "cache"
    (root / "backbones").mkdir(parents=True)
    for path in [*shared.glob("backbones/*.json"), *shared.glob("backbones/*.onnx")]:
        shutil.copy(path, root / "backbones")
    monkeypatch.setenv("COTEACH_CACHE", str(root))
    return root


def test_the_cache_goes_by_content_and_recovers(
    photos, tiny, finished_run, tmp_path, private_cache
):
    def count_computed(data):
        return coteach.train(
            data, tmp_path / "run", overwrite=True, **tiny
        ).record.metrics.features_computed

    data = shutil.copytree(photos, tmp_path / "photos")
    assert count_computed(photos) == 120
    (data / "red").rename(data / "crimson")
    save_image(data / "blue/new.png", 2, 999)
    assert count_computed(data) == 1
    for path in (p for p in private_cache.rglob("*") if p.suffix in {".shard", ".onnx"}):
        path.write_bytes(path.read_bytes()[:-9] + b"scribbled")
    assert count_computed(photos) == 120 and have_same_weights(tmp_path / "run", finished_run)


def test_two_runs_share_a_cache_but_not_a_directory(
    photos, tiny, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    both = [start_command("train", photos, *format_flags(tiny)) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert all(
        have_same_weights(tmp_path / "runs" / name, finished_run) for name in ("photos", "photos-2")
    )
    with run_directory.lock_run_directory(tmp_path / "busy", Path(), {}, False):
        assert (
            "another run is training" in run_cli("train", photos, "--out", "busy", ok=False).stderr
        )


def test_an_unguarded_script_with_read_only_data_and_no_home(photos, tiny, finetune, tmp_path):
    data = shutil.copytree(photos, tmp_path / "photos")
    for path in (data, *data.rglob("*")):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))}
    script = f"""
import coteach, multiprocessing.process, torch
multiprocessing.process.BaseProcess.start = torch.Tensor.share_memory_ = None  # so no /dev/shm
print(len(coteach.train("photos", **{tiny}).suspects))
print(coteach.train("photos", **{finetune}).directory)
"""
    (tmp_path / "script.py").write_text(script)
    environment = {
        k: v
        for k, v in os.environ.items()
        if k
        not in {
            "COTEACH_CACHE",
            "COTEACH_HISTORY",
            "XDG_CACHE_HOME",
            "XDG_DATA_HOME",
            "ORT_DISABLE_TELEMETRY",
        }
    } | {"HOME": os.devnull}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["24", str(tmp_path / "runs/photos-2")], done.stderr
    assert "telemetry" not in done.stderr  # With no home, ONNX Runtime warns if it is on.
    assert before == {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))}


def test_a_newer_or_damaged_run_gets_a_clear_message(run, photos):
    for name, use in {
        "model.onnx": lambda r: r.predict(photos),
        "samples.parquet": lambda r: r.labels,
        "model.safetensors": lambda r: r.module(),
    }.items():
        (run / name).write_bytes((run / name).read_bytes()[:-50])
        with pytest.raises(coteach.CoteachError, match=f"{name} is damaged"):
            use(coteach.load(run))
    record = json.loads((run / "run.json").read_text())
    for text, message in {
        json.dumps(record | {"format_version": 3}): "upgrade",
        json.dumps(record | {"classes": 3}): "damaged",
        "{": "damaged",
    }.items():
        (run / "run.json").write_text(text)
        with pytest.raises(coteach.CoteachError, match=message):
            coteach.load(run)


def test_loading_a_run_unpickles_nothing(run, photos):
    script = f"""
import sys, coteach
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
run = coteach.load({str(run)!r})
print(run.predict({str(photos / "red/0-1.png")!r})[0].label, len(run.labels))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "red 120\n"
    )


@pytest.mark.parametrize("name", TARGETS)
def test_parsers_raise_only_our_errors(name, tmp_path):
    inputs, parse = TARGETS[name]
    outcomes = set()

    @given(inputs)
    def feed(content):
        try:
            parse(content, tmp_path)
            outcomes.add("read")
        except coteach.CoteachError:
            outcomes.add("refused")

    feed()
    assert outcomes == {"read", "refused"}


def test_a_read_only_cache_is_used(photos, tiny, tmp_path, private_cache):
    coteach.train(photos, tmp_path / "first", **tiny)
    command = [*COTEACH, "train", photos, "--out", tmp_path / "second", *format_flags(tiny)]
    subprocess.run(["chmod", "-R", "a-w", private_cache], check=True)
    if os.geteuid() == 0:  # Root ignores permissions while it has this capability.
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Cannot write" in result.stderr and "Preparing" not in result.stderr
    assert coteach.load(tmp_path / "second").record.metrics.features_computed == 0
