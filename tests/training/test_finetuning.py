"""Fine-tuning of whole networks, in one process."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support import have_same_weights, read_rows, write_class_directories
from support.training import MICRO_CNN

import coteach
from coteach.config.loading import load_settings
from coteach.models.backbones import load_backbone
from coteach.training.sampling import sample_balanced_subset, shuffle_into_batches


@pytest.fixture
def micro(finetune):
    return finetune | MICRO_CNN


def load_weights(run, name="model.safetensors"):
    return safetensors.torch.load_file(run / name)


def test_stage_2_freezes_batch_norm_and_can_start_from_an_earlier_stage_1(photos, micro, tmp_path):
    first = coteach.train(photos, tmp_path / "a", **micro).directory
    before, after = load_weights(first, "stage1-1.safetensors"), load_weights(first)
    for name, frozen in {
        "1.running_mean": True,
        "1.weight": True,
        "0.weight": False,
    }.items():
        assert (
            before[f"network0/trunk.body.{name}"].equal(after[f"networks.0.trunk.body.{name}"])
            == frozen
        )

    other = micro | {"forget_rate": 0.4}
    reused = coteach.train(photos, tmp_path / "b", stage1=first, **other).directory
    assert have_same_weights(reused, coteach.train(photos, tmp_path / "c", **other).directory)
    assert (
        len({(run / "metrics.jsonl").read_text().splitlines()[0] for run in (first, reused)}) == 1
    )
    with pytest.raises(coteach.CoteachError, match="epochs was 3, and is now 4"):
        coteach.train(photos, tmp_path / "d", stage1=first, **micro | {"epochs": 4})


def test_a_nan_stops_clearly_and_keeps_the_last_checkpoint(photos, micro, tmp_path):
    diverging = micro | {"optimizer": "sgd", "stage2_learning_rate": 1e12}
    with pytest.raises(coteach.CoteachError, match="NaN.*stage2.*last good checkpoint"):
        coteach.train(photos, tmp_path / "run", **diverging)
    kept = load_weights(tmp_path / "run", "unfinished/checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in kept.values())
    with pytest.raises(coteach.CoteachError, match="checkpoint from other settings"):
        coteach.train(photos, tmp_path / "run", **micro)
    restarted = coteach.train(photos, tmp_path / "run", overwrite=True, **micro)
    expected = coteach.train(photos, tmp_path / "new", **micro)
    assert have_same_weights(restarted.directory, expected.directory)


def test_damaged_images_met_while_fine_tuning_are_skipped(photos, micro, tmp_path):
    data = shutil.copytree(photos, tmp_path / "photos")
    (data / "red/bad.png").write_text("junk")
    run = coteach.train(data, tmp_path / "run", **micro)
    assert [row["image"] for row in read_rows(run.directory / "skipped.csv")] == ["red/bad.png"]
    assert run.record.data.images["train"] == 120


@pytest.mark.parametrize(
    ("recipe", "class_count", "overrides"),
    [
        ("animal10n", 10, {"backbone": "micro-vgg", "image_size": 8, "channels": 64}),
        ("cifar10", 10, MICRO_CNN),
        ("cifar100", 100, MICRO_CNN),
        ("clothing1m", 14, MICRO_CNN | {"short_edge": 10}),
    ],
)
def test_a_recipe_runs_at_a_small_scale(recipe, class_count, overrides, tmp_path):
    write_class_directories(tmp_path / "data", 2, 0, [str(n) for n in range(class_count)])
    overrides = overrides | {"schedule_scale": 1e-4, "pretrained": False, "balanced_subset": 10}
    run = coteach.train(tmp_path / "data", tmp_path / "run", recipe=recipe, **overrides)
    lines = (run.directory / "metrics.jsonl").read_text().splitlines()
    phases = dict.fromkeys(json.loads(line)["phase"] for line in lines)
    assert list(phases) == ["stage1-1", "stage1-2", "stage2"]
    (prediction,) = run.predict(tmp_path / "data/0/0-0.png")
    pixels = torch.tensor(run.preprocessing((tmp_path / "data/0/0-0.png").read_bytes())[None])
    assert run.module()(pixels).max().item() == pytest.approx(prediction.confidence, abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "width"),
    [("animal10n", 4096), ("cifar10", 512), ("cifar100", 512), ("clothing1m", 512)],
)
def test_a_recipes_backbone_has_the_papers_width_at_its_image_size(recipe, width):
    name, size = load_settings(recipe, None, None).get_backbone_and_size()
    backbone = load_backbone(name, size, pretrained=False)
    assert (backbone.width, backbone.ends_in_dropout) == (width, recipe == "animal10n")


def test_a_balanced_subset_prefers_reviewed_rows_and_no_batch_has_one_row():
    labels, trusted = np.repeat([0, 1, 2], [50, 10, 3]), np.arange(63) == 7
    first, second = (sample_balanced_subset(labels, trusted, 15, seed) for seed in (0, 1))
    assert (
        np.bincount(labels[first]).tolist() == [5, 5, 3]
        and 7 in first
        and set(first) != set(second)
    )
    assert [len(batch) for batch in shuffle_into_batches(np.arange(9), 4, 0)] == [4, 5]


def test_a_compiled_network_trains_as_an_eager_one(photos, micro, tmp_path, monkeypatch):
    """Traced by Dynamo, without the slow code generation."""
    traced_graphs, compile_module = [], torch.nn.Module.compile

    def record_graph(graph, _):
        traced_graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **_: compile_module(self, backend=record_graph)
    )
    settings = micro | {"method": "nested", "epochs": 1}
    compiled = coteach.train(photos, tmp_path / "compiled", compile=True, **settings)
    eager = coteach.train(photos, tmp_path / "eager", **settings)
    assert traced_graphs
    torch.testing.assert_close(load_weights(compiled.directory), load_weights(eager.directory))
    assert compiled.predict(photos / "red") == eager.predict(photos / "red")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_learns(photos, clean_photos, micro, tmp_path, precision):
    run = coteach.train(photos, tmp_path / "run", **micro | {"precision": precision, "epochs": 5})
    assert run.evaluate(clean_photos)["accuracy"] >= 0.9
