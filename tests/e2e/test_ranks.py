"""Training on several ranks gives the results of one process. Each world size starts once."""

import json
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import format_flags, have_same_weights
from support.forking import needs_fork, run_on_ranks
from support.ranks import run_three_rank_cases, run_two_rank_cases
from support.training import run_torchrun

import coteach
from coteach.methods import METHODS

pytestmark = needs_fork

# The command line, which also records the gloo threads before and after the group is destroyed.
# `pthread_join` returns while the kernel is still releasing a thread, so one with PF_EXITING in its
# flags has ended, although /proc lists it.
THREAD_RECORDING_SCRIPT = """
import contextlib, json, os, pathlib, torch.distributed, coteach.cli

PF_EXITING = 4

def list_gloo_threads():
    names = []
    for path in pathlib.Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, _, fields = path.read_text().partition("(")[2].rpartition(")")
            if "gloo" in name and not int(fields.split()[6]) & PF_EXITING:
                names.append(name)
    return names

def destroy_and_record(destroy=torch.distributed.destroy_process_group):
    before = list_gloo_threads()
    destroy()
    path = pathlib.Path(__file__).with_name(f"threads-{os.environ['RANK']}.json")
    path.write_text(json.dumps([before, list_gloo_threads()]))

torch.distributed.destroy_process_group = destroy_and_record
coteach.cli.main()
"""


@pytest.fixture(scope="module")
def two_ranks(few_photos, tiny, finetune, tmp_path_factory):
    """The output directories of one process and of two ranks."""
    directories = [tmp_path_factory.mktemp(name) for name in ("one", "two")]
    with pytest.MonkeyPatch.context() as patches:
        # Only the converted backbones are shared, so both compute their features and choices.
        for directory in directories:
            (directory / "cache").mkdir()
            (directory / "cache/backbones").symlink_to(
                Path(os.environ["COTEACH_CACHE"], "backbones")
            )
        patches.setenv("COTEACH_CACHE", str(directories[0] / "cache"))
        run_two_rank_cases(few_photos, directories[0], tiny, finetune)
        patches.setenv("COTEACH_CACHE", str(directories[1] / "cache"))
        run_on_ranks(2, run_two_rank_cases, few_photos, directories[1], tiny, finetune)
    return directories


@pytest.fixture(scope="module")
def three_ranks(few_photos, finetune, tmp_path_factory):
    """The output directories of one process and of three ranks."""
    one, three = (tmp_path_factory.mktemp(name) for name in ("one", "three"))
    run_three_rank_cases(few_photos, one, finetune)
    run_on_ranks(3, run_three_rank_cases, few_photos, three, finetune)
    return one, three


def assert_same_losses(history, expected):
    losses, expected_losses = ([entry["loss"] for entry in h] for h in (history, expected))
    assert losses and losses == pytest.approx(expected_losses, rel=1e-3, abs=1e-4)


def test_steps_on_two_ranks_equal_the_same_steps_on_one(two_ranks):
    """An odd batch, batch norm, augmentation, selection and validation, through both stages."""
    one, two = (coteach.load(directory / "finetuned") for directory in two_ranks)
    weights = [safetensors.torch.load_file(r.directory / "model.safetensors") for r in (two, one)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
    assert two.record.metrics.accuracy_by_k == one.record.metrics.accuracy_by_k


def test_every_method_runs_on_two_ranks_as_on_one(two_ranks, subtests):
    one, two = (json.loads((directory / "histories.json").read_text()) for directory in two_ranks)
    for method in METHODS:
        with subtests.test(method):
            assert_same_losses(two[method], one[method])


def test_compare_runs_on_two_ranks_as_on_one(two_ranks):
    logs = [sorted(directory.glob("compared/cells/*/*/metrics.jsonl")) for directory in two_ranks]
    assert len(logs[0]) == 2
    for paths in zip(*logs, strict=True):
        one, two = (map(json.loads, path.read_text().splitlines()) for path in paths)
        assert_same_losses(two, one)


def test_two_ranks_adapt_and_cascade_as_one_does(two_ranks, few_photos):
    one, two = (coteach.load(directory / "adapted") for directory in two_ranks)
    assert one.record.is_adapted and have_same_weights(one.directory, two.directory)
    pixels = torch.tensor(one.preprocessing((few_photos / "red/0-1.png").read_bytes())[None])
    expected = one.predict(few_photos / "red/0-1.png")[0].confidence
    assert one.module()(pixels).max().item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("feed", ["resident", "streamed"])
def test_three_ranks_with_a_last_batch_of_two_train_as_one(feed, three_ranks):
    one, three = (safetensors.torch.load_file(directory / feed) for directory in three_ranks)
    for weights in (one, three):
        # The last batch is replicated, which changes Bessel's correction, and so k*.
        del weights["trunk.body.1.running_var"], weights["nested._extra_state"]
    torch.testing.assert_close(three, one, atol=1e-4, rtol=1e-3)


def test_torchrun_shards_feature_extraction_and_no_gloo_thread_outlives_the_process_group(
    photos, tiny, finished_run, tmp_path, empty_feature_cache
):
    """Only new interpreters can show the leak, which depends on the order of imports."""
    (script := tmp_path / "script.py").write_text(THREAD_RECORDING_SCRIPT)
    result = run_torchrun(script, "train", photos, "--out", tmp_path / "run", *format_flags(tiny))
    assert result.stdout.count("Trained on") == 1
    assert have_same_weights(tmp_path / "run", finished_run)
    sizes = [path.stat().st_size for path in empty_feature_cache.glob("features/*/*.shard")]
    # A row is a digest and float16 features: each rank's half of all 13 readouts, then the choice.
    assert sorted(sizes) == [120 * (16 + 2 * 64), *[60 * (16 + 2 * 64 * 13)] * 2]
    for rank in range(2) if sys.platform == "linux" else ():
        before, after = json.loads((tmp_path / f"threads-{rank}.json").read_text())
        assert before and not after
