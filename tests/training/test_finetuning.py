import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from support import format_flags, have_same_weights, read_rows, write_class_directories
from support.training import run_torchrun

import coteach
from coteach.methods import METHODS
from coteach.training.sampling import sample_balanced_subset, shuffle_into_batches


def load_weights(run, name="model.safetensors"):
    return safetensors.torch.load_file(run / name)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def test_steps_on_two_ranks_equal_the_same_steps_on_one(photos, finetune, tmp_path):
    """An odd batch, batch norm, augmentation, selection and validation, through both stages."""
    settings = finetune | {"optimizer": "sgd", "epochs": 1, "batch_size": 37}
    one = coteach.train(photos, tmp_path / "one", **settings)
    done = run_torchrun(
        "-m", "coteach", "train", photos, "--out", tmp_path / "two", *format_flags(settings)
    )
    assert done.stdout.count("Trained on") == 1
    torch.testing.assert_close(
        load_weights(tmp_path / "two"), load_weights(one.directory), atol=1e-4, rtol=1e-3
    )
    assert (
        coteach.load(tmp_path / "two").record.metrics.accuracy_by_k
        == one.record.metrics.accuracy_by_k
    )


def test_every_method_runs_on_two_ranks_as_on_one(photos, tiny, finetune, tmp_path):
    settings = (
        finetune
        | tiny
        | {"pretrained": True, "optimizer": "sgd", "epochs": 2, "batch_size": 55, "dropout": 0}
    )
    coteach.compare(
        photos, {"method": list(METHODS)}, seeds=1, test=photos, out=tmp_path / "one", **settings
    )
    varied = ["--vary", f"method={','.join(METHODS)}", "--seeds", 1, "--test", photos]
    run_torchrun(
        "-m",
        "coteach",
        "compare",
        photos,
        *varied,
        "--out",
        tmp_path / "two",
        *format_flags(settings),
    )
    logs = list((tmp_path / "one").glob("cells/*/*/metrics.jsonl"))
    assert len(logs) == len(METHODS)
    for log in logs:
        both = log, tmp_path / "two" / log.relative_to(tmp_path / "one")
        one, two = (
            [json.loads(line)["loss"] for line in path.read_text().splitlines()] for path in both
        )
        assert two == pytest.approx(one, rel=1e-3, abs=1e-4)


def test_ranks_share_out_feature_extraction(
    photos, tiny, finished_run, tmp_path, empty_feature_cache
):
    run_torchrun("-m", "coteach", "train", photos, "--out", tmp_path / "run", *format_flags(tiny))
    sizes = [path.stat().st_size for path in empty_feature_cache.glob("features/*/*.shard")]
    # A row is a digest and float16 features: each rank's half of all 13 readouts, then the choice.
    assert sorted(sizes) == [120 * (16 + 2 * 64), *[60 * (16 + 2 * 64 * 13)] * 2]
    assert have_same_weights(tmp_path / "run", finished_run)


def test_two_ranks_adapt_and_cascade_as_one_does(photos, tiny, tmp_path, empty_feature_cache):
    settings = tiny | {"adapt": True, "cascade": tiny["backbone"]}
    run_torchrun(
        "-m", "coteach", "train", photos, "--out", tmp_path / "two", *format_flags(settings)
    )
    shutil.rmtree(empty_feature_cache / "choices")
    one = coteach.train(photos, tmp_path / "one", **settings)
    assert one.record.is_adapted and have_same_weights(one.directory, tmp_path / "two")
    pixels = torch.from_numpy(one.preprocessing((photos / "red/0-1.png").read_bytes())[None].copy())
    expected = one.predict(photos / "red/0-1.png")[0].confidence
    assert one.module()(pixels).max().item() == pytest.approx(expected, abs=0.02)


def test_stage_2_freezes_batch_norm_and_can_start_from_an_earlier_stage_1(
    photos, finetune, tmp_path
):
    first = coteach.train(photos, tmp_path / "a", **finetune).directory
    before, after = load_weights(first, "stage1-1.safetensors"), load_weights(first)
    for name, frozen in {
        "bn1.running_mean": True,
        "bn1.weight": True,
        "layer1.0.conv1.weight": False,
    }.items():
        assert (
            before[f"network0/trunk.body.{name}"].equal(after[f"networks.0.trunk.body.{name}"])
            == frozen
        )

    other = finetune | {"forget_rate": 0.4}
    reused = coteach.train(photos, tmp_path / "b", stage1=first, **other).directory
    assert have_same_weights(reused, coteach.train(photos, tmp_path / "c", **other).directory)
    assert (
        len({(run / "metrics.jsonl").read_text().splitlines()[0] for run in (first, reused)}) == 1
    )
    with pytest.raises(coteach.CoteachError, match="epochs was 3, and is now 4"):
        coteach.train(photos, tmp_path / "d", stage1=first, **finetune | {"epochs": 4})


@pytest.mark.parametrize("streamed", [False, True])
def test_three_ranks_with_a_last_batch_of_two_train_as_one(streamed, photos, tmp_path):
    """Swin fails on an empty share. A streamed stage 1 gathers no pixels but the last batch's."""
    (tmp_path / "script.py").write_text(f"""
import sys, timm, torch, coteach
from coteach.distributed import ranks
from coteach.loaders import image_feed
from coteach.models import backbones

def build():
    swin = timm.models.SwinTransformer(
        32, 4, num_classes=0, embed_dim=8, depths=[1], num_heads=[1], drop_path_rate=0)
    swin.unused = torch.nn.Parameter(torch.zeros(1))
    return torch.nn.Sequential(swin, torch.nn.BatchNorm1d(8)), 8

def gather_rows(local, count, gather=ranks.gather_rows):
    assert local.ndim < 4 or count == 2, "pixels were gathered"
    return gather(local, count)

backbones.PAPER_BACKBONES["swin"] = backbones.PaperBackbone(build, 32)
ranks.gather_rows = gather_rows
image_feed.MAX_RESIDENT_HOST_BYTES *= {not streamed}
coteach.compare({str(photos)!r}, dict(method=["nested"]), seeds=1, test={str(photos)!r},
    out=sys.argv[1],
    finetune=True, backbone="swin", pretrained=False, optimizer="sgd", learning_rate=0.05, epochs=2,
    batch_size=59, validation_share=0, precision="float32")
""")
    subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / "one"], check=True)
    run_torchrun("--nproc-per-node=3", tmp_path / "script.py", tmp_path / "three")
    one, three = (
        safetensors.torch.load_file(next(tmp_path.glob(f"{name}/**/stage1-1.safetensors")))
        for name in ("one", "three")
    )
    # The last batch is replicated, which changes Bessel's correction.
    del one["network0/trunk.body.1.running_var"], three["network0/trunk.body.1.running_var"]
    del one["network0/nested._extra_state"], three["network0/nested._extra_state"]
    torch.testing.assert_close(three, one, atol=1e-4, rtol=1e-3)


def test_a_nan_stops_clearly_and_keeps_the_last_checkpoint(photos, finetune, tmp_path):
    diverging = finetune | {"optimizer": "sgd", "stage2_learning_rate": 1e12}
    with pytest.raises(coteach.CoteachError, match="NaN.*stage2.*last good checkpoint"):
        coteach.train(photos, tmp_path / "run", **diverging)
    kept = load_weights(tmp_path / "run", "unfinished/checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in kept.values())
    with pytest.raises(coteach.CoteachError, match="checkpoint from other settings"):
        coteach.train(photos, tmp_path / "run", **finetune)
    assert coteach.train(photos, tmp_path / "run", overwrite=True, **finetune).k_star >= 1


def test_damaged_images_met_while_fine_tuning_are_skipped(photos, finetune, tmp_path):
    data = shutil.copytree(photos, tmp_path / "photos")
    (data / "red/bad.png").write_text("junk")
    run = coteach.train(data, tmp_path / "run", **finetune)
    assert [row["image"] for row in read_rows(run.directory / "skipped.csv")] == ["red/bad.png"]
    assert run.record.data.images["train"] == 120


@pytest.mark.parametrize(
    ("recipe", "classes"),
    [("cifar10", 10), ("cifar100", 100), ("animal10n", 10), ("clothing1m", 14)],
)
def test_a_recipe_runs_at_a_small_scale(recipe, classes, tmp_path):
    write_class_directories(tmp_path / "data", 2, 0, [str(n) for n in range(classes)])
    small = {
        "schedule_scale": 1e-4,
        "pretrained": False,
        "balanced_subset": 10,
        "channels": 64 if recipe == "animal10n" else None,
    }
    if recipe == "cifar100":  # `cifar10` runs the same network at its full size.
        small["image_size"] = 8
    run = coteach.train(tmp_path / "data", tmp_path / "run", recipe=recipe, **small)
    phases = [
        json.loads(line)["phase"]
        for line in (run.directory / "metrics.jsonl").read_text().splitlines()
    ]
    assert list(dict.fromkeys(phases)) == ["stage1-1", "stage1-2", "stage2"]
    (prediction,) = run.predict(tmp_path / "data/0/0-0.png")
    pixels = run.preprocessing((tmp_path / "data/0/0-0.png").read_bytes())
    assert float(run.module()(torch.tensor(pixels[None])).detach().max()) == pytest.approx(
        prediction.confidence, abs=1e-3
    )
    shutil.rmtree(run.directory)


def test_sampling():
    labels, trusted = np.repeat([0, 1, 2], [50, 10, 3]), np.arange(63) == 7
    first, second = (sample_balanced_subset(labels, trusted, 15, seed) for seed in (0, 1))
    assert (
        np.bincount(labels[first]).tolist() == [5, 5, 3]
        and 7 in first
        and set(first) != set(second)
    )
    assert [len(batch) for batch in shuffle_into_batches(np.arange(9), 4, 0)] == [4, 5]


def test_a_compiled_network_trains_as_an_eager_one(photos, finetune, tmp_path, monkeypatch):
    """Traced by Dynamo, without the slow code generation."""
    traced_graphs, compile_module = [], torch.nn.Module.compile

    def record_graph(graph, _):
        traced_graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **_: compile_module(self, backend=record_graph)
    )
    settings = finetune | {"method": "nested", "epochs": 1}
    compiled = coteach.train(photos, tmp_path / "compiled", compile=True, **settings)
    eager = coteach.train(photos, tmp_path / "eager", **settings)
    assert traced_graphs
    torch.testing.assert_close(load_weights(compiled.directory), load_weights(eager.directory))
    assert compiled.predict(photos / "red") == eager.predict(photos / "red")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_learns(photos, clean_photos, finetune, tmp_path, precision):
    run = coteach.train(
        photos, tmp_path / "run", **finetune | {"precision": precision, "epochs": 5}
    )
    assert run.evaluate(clean_photos)["accuracy"] >= 0.9


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_outlives_the_process_group(tmp_path):
    (tmp_path / "script.py").write_text("""
import pathlib, time, torch
from coteach import distributed

def list_gloo_threads():
    return [p for p in pathlib.Path("/proc/self/task").glob("*/comm") if "gloo" in p.read_text()]

with distributed.join_process_group("cpu"):
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert distributed.gather_objects(1) == [1, 1] and list_gloo_threads()
time.sleep(1)  # A joined thread stays in /proc until the kernel has released it.
print(len(list_gloo_threads()), end="")
""")
    assert run_torchrun(tmp_path / "script.py").stdout == "00"
