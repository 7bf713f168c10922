"""Kills, full disks and damage. `benchmarks/kills.py` is the longer form."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from support import (
    format_flags,
    have_same_weights,
    run_cli,
    save_image,
)
from support.backbones import load_shallow_weights, save_shallow_backbone
from support.forking import needs_fork, run_forked, run_forked_concurrently
from support.fuzzing import TARGETS
from support.training import (
    MICRO_CNN,
    SHORT_SCHEDULE,
    run_main,
    run_main_until_signal,
    run_main_with_file_size_limit,
)

import coteach
from coteach import cache
from coteach.storage import directory as run_directory


@needs_fork
def test_the_same_command_resumes_after_ctrl_c_and_kill_9(photos, finetune, tmp_path):
    settings = finetune | MICRO_CNN | {"epochs": 6, "stage2_epochs": 12}
    command = ["train", photos, "--out", tmp_path / "run", *format_flags(settings)]
    for signal_number, phase, expected_status in (
        (signal.SIGINT, "stage1-1", 130),
        (signal.SIGKILL, "stage1-2", -signal.SIGKILL),
        (signal.SIGKILL, "stage2", -signal.SIGKILL),
    ):
        result = run_forked(run_main_until_signal, signal_number, phase, *command)
        assert "Traceback" not in result.stderr and result.returncode == expected_status
        with pytest.raises(coteach.CoteachError, match="unfinished"):
            coteach.load(tmp_path / "run")
    assert "Resuming" in run_cli(*command).stderr
    expected = coteach.train(photos, tmp_path / "uninterrupted", **settings)
    assert have_same_weights(tmp_path / "run", expected.directory)


def test_a_run_that_dies_while_replacing_another_is_whole_when_opened(
    run, photos, tiny, monkeypatch
):
    def move_one_file_and_die(directory):
        if (ready := directory / "unfinished/ready").exists():
            (ready / "model.onnx").replace(directory / "model.onnx")
            raise KeyboardInterrupt

    monkeypatch.setattr(run_directory, "finish_publishing", move_one_file_and_die)
    with pytest.raises(KeyboardInterrupt):
        coteach.train(photos, run, overwrite=True, seed=5, **tiny | {"epochs": 6})
    opened = coteach.load(run)
    assert (
        opened.record.settings["seed"] == 5
        and opened.predict(photos / "red/0-1.png")[0].label == "red"
    )


@needs_fork
def test_a_full_disk_loses_nothing(photos, tiny, finished_run, tmp_path):
    def assert_fails_to_write(*arguments):
        result = run_forked(run_main_with_file_size_limit, 400_000, *arguments)
        assert result.returncode == 1 and "File too large" in result.stderr
        assert "Traceback" not in result.stderr

    command = ["train", photos, "--out", tmp_path / "run", *format_flags(tiny)]
    assert_fails_to_write(*command)
    assert not (tmp_path / "run/run.json").exists()
    run_cli(*command)
    assert have_same_weights(tmp_path / "run", finished_run)
    (tmp_path / "m.onnx").write_text("the last export")
    assert_fails_to_write("export", finished_run, "--out", tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_text() == "the last export"
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.fixture
def private_cache(finished_run, tmp_path, monkeypatch):
    """A cache that a test may damage. It has a copy of the converted backbones, and no features."""
    shared, root = Path(os.environ["COTEACH_CACHE"]), tmp_path / "cache"
    (root / "backbones").mkdir(parents=True)
    for path in [*shared.glob("backbones/*.json"), *shared.glob("backbones/*.onnx")]:
        shutil.copy(path, root / "backbones")
    monkeypatch.setenv("COTEACH_CACHE", str(root))
    return root


def corrupt_files(paths):
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")


def test_cached_features_are_found_by_content_and_recomputed_if_corrupt(
    photos, tiny, tmp_path, private_cache
):
    def count_computed(data, name):
        run = coteach.train(data, tmp_path / name, **tiny | SHORT_SCHEDULE)
        return run.record.metrics.features_computed

    data = shutil.copytree(photos, tmp_path / "photos")
    assert count_computed(photos, "first") == 120
    (data / "red").rename(data / "crimson")
    save_image(data / "blue/new.png", 2, 999)
    assert count_computed(data, "renamed") == 1
    corrupt_files(list(private_cache.rglob("*.shard")))
    assert count_computed(photos, "recovered") == 120
    assert have_same_weights(tmp_path / "recovered", tmp_path / "first")


@needs_fork
def test_two_runs_share_a_cache_and_rebuild_its_corrupt_graph_but_share_no_directory(
    photos, tiny, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    backbone = save_shallow_backbone(tmp_path / "shallow", load_shallow_weights(tiny))
    settings = tiny | SHORT_SCHEDULE | {"backbone": backbone}
    expected = coteach.train(photos, "alone", **settings).directory
    corrupt_files(list(request.getfixturevalue("private_cache").rglob("*.onnx")))
    results = run_forked_concurrently([{}, {}], run_main, "train", photos, *format_flags(settings))
    assert [result.returncode for result in results] == [0, 0], results
    assert all(have_same_weights(Path("runs", name), expected) for name in ("photos", "photos-2"))
    with run_directory.lock_run_directory(tmp_path / "busy", Path(), {}, False):
        assert (
            "another run is training" in run_cli("train", photos, "--out", "busy", ok=False).stderr
        )


def get_unprivileged_prefix():
    """The start of a command that obeys file permissions, which root otherwise ignores."""
    if os.geteuid() != 0:
        return []
    if not shutil.which("setpriv"):
        pytest.skip("setpriv is not installed")
    return ["setpriv", "--bounding-set=-dac_override"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_an_unguarded_script_with_read_only_data_a_read_only_cache_and_no_home(
    photos, tiny, finetune, tmp_path, private_cache
):
    prefix, data = get_unprivileged_prefix(), shutil.copytree(photos, tmp_path / "photos")
    frozen, finetuned = tiny | SHORT_SCHEDULE, finetune | {"epochs": 1}
    coteach.train(data, tmp_path / "first", **frozen)
    subprocess.run(["chmod", "-R", "a-w", data, private_cache], check=True)
    before = {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))}
    (tmp_path / "script.py").write_text(f"""
import coteach, logging, multiprocessing.process, torch
multiprocessing.process.BaseProcess.start = torch.Tensor.share_memory_ = None  # so no /dev/shm
logging.getLogger("coteach").setLevel(logging.INFO)
logging.basicConfig()
run = coteach.train("photos", **{frozen})
print(len(run.suspects), run.record.metrics.features_computed, flush=True)
logging.warning("Fine-tuning")
print(coteach.train("photos", **{finetuned}).directory)
""")
    unset = {"COTEACH_HISTORY", "XDG_CACHE_HOME", "XDG_DATA_HOME", "ORT_DISABLE_TELEMETRY"}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    result = subprocess.run(
        [*prefix, sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment | {"HOME": os.devnull},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["24", "0", str(tmp_path / "runs/photos-2")], result.stderr
    frozen_log = result.stderr.partition("Fine-tuning")[0]
    assert f"Cannot write to {private_cache}" in frozen_log and "Preparing" not in frozen_log
    assert "telemetry" not in result.stderr  # With no home, ONNX Runtime warns if it is on.
    assert before == {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))}


@pytest.mark.skipif(os.name != "posix", reason="needs $HOME to locate the cache")
def test_without_a_home_the_default_cache_is_temporary(monkeypatch, caplog):
    monkeypatch.delenv("COTEACH_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    cache.get_or_build_graph("key", lambda: ({}, b"graph"))
    assert cache.find_graph("key")[1] == b"graph" and "Cannot write" in caplog.text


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
        json.dumps(record | {"format_version": 4}): "upgrade",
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
