"""`--quality best` chooses between backbones, and downloads no more of them than it uses."""

import itertools

import numpy as np
import pytest
import safetensors.torch
from PIL import Image
from support import have_same_weights, make_blobs
from support.backbones import format_config, load_shallow_weights, save_shallow_backbone
from support.hub_server import serve_hub

import coteach
from coteach.auditing.selection import select_candidate
from coteach.config import settings
from coteach.pipeline.selection import SAMPLE_SIZE

BEST = {"quality": "best", "precision": "float32", "epochs": 6}
ALTERNATIVE = "hf-hub:example/shallow"


@pytest.mark.parametrize("seed", range(2))
def test_the_better_candidate_wins_under_noise(seed):
    signal, labels, _ = make_blobs(500, wrong=0.4, width=64, seed=seed, spread=0.5)
    useless, noise = np.random.default_rng(seed).normal(size=(2, 500, 64))
    rows = np.arange(500)
    assert select_candidate([np.hstack([useless, noise]), noise, signal], labels, rows) == 2
    assert select_candidate([signal, useless], labels, rows) == 0
    assert select_candidate([signal + noise, signal], labels, rows) == 1


@pytest.mark.parametrize("seed", range(2))
def test_fewer_errors_win_over_tighter_clusters(seed):
    random, rows = np.random.default_rng(seed), np.arange(SAMPLE_SIZE)
    true_labels = rows % 20
    labels = np.where(random.random(SAMPLE_SIZE) < 0.2, random.permuted(true_labels), true_labels)
    means, noise = random.normal(size=(20, 128)), random.normal(size=(2, SAMPLE_SIZE, 128))
    tight = means[true_labels.clip(2)] + 0.5 * noise[0]  # Three classes coincide.
    diffuse = means[true_labels] + 2 * noise[1]
    assert select_candidate([tight, diffuse], labels, rows) == 1


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """`best` is a colour-blind backbone, or `ALTERNATIVE` from a local server."""
    weights = load_shallow_weights(tiny)
    kernels = weights["patch_embed.proj.weight"]
    embedding = {"patch_embed.proj.weight": 10 * (kernels - kernels.mean((2, 3), keepdim=True))}
    blind = save_shallow_backbone(tmp_path / "blind", weights | embedding)
    monkeypatch.setitem(settings.QUALITIES, "best", (blind, 32))
    monkeypatch.setitem(settings.ALTERNATIVE_BACKBONES, "best", (ALTERNATIVE,))
    with serve_hub(tmp_path, monkeypatch) as server:
        server.files["example/shallow/config.json"] = format_config().encode()
        server.files["example/shallow/model.safetensors"] = safetensors.torch.save(weights)
        yield server


def test_a_run_goes_on_after_a_failed_download_and_then_takes_the_better_backbone(
    hub, photos, clean_photos, tmp_path, caplog
):
    hub.faults["GET"] = itertools.repeat(503)
    alone = coteach.audit(photos, tmp_path / "alone", **BEST)
    assert alone.record.architecture.endswith(".safetensors")
    assert f"Going on without {ALTERNATIVE}: cannot" in caplog.text

    hub.faults["GET"] = iter(())
    run = coteach.train(photos, tmp_path / "run", **BEST)
    assert f"Backbone: {ALTERNATIVE}, at 32 pixels." in run.summary()
    assert run.evaluate(clean_photos)["accuracy"] >= 0.95
    hub.requests.clear()
    fixed = coteach.train(photos, tmp_path / "fixed", corrections={"red/0-1.png": "blue"}, **BEST)
    assert (fixed.record.architecture, fixed.record.metrics.features_computed) == (ALTERNATIVE, 0)
    assert not hub.requests

    stored = coteach.Settings(**run.record.settings | {"history": False})
    again = coteach.train(photos, tmp_path / "again", settings=stored)
    assert have_same_weights(run.directory, again.directory)


def test_a_named_backbone_is_used_and_nothing_else_is_downloaded(hub, photos, tmp_path):
    blind = settings.QUALITIES["best"][0]
    run = coteach.audit(photos, tmp_path / "run", backbone=blind, **BEST)
    assert (run.record.architecture, hub.requests) == (blind, [])


def write_stripes(root, side):
    """The class is the direction of stripes that are too fine for half as many pixels."""
    for seed in range(120):
        pixels = np.random.default_rng(seed).integers(100, size=(4, 4, 3))
        pixels = pixels.repeat(side // 4, 0).repeat(side // 4, 1)
        pixels[::2] += 150
        (root / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.swapaxes(0, seed % 2).astype(np.uint8))
        image.save(root / f"{seed % 2}/{seed}.png")
    return root


def test_best_takes_more_pixels_where_the_images_have_finer_detail(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(settings.QUALITIES, "best", (tiny["backbone"], 32))
    monkeypatch.setitem(settings.DETAIL_BACKBONES, "best", (tiny["backbone"], 112))
    monkeypatch.delitem(settings.ALTERNATIVE_BACKBONES, "best")
    large, small = (write_stripes(tmp_path / str(side), side) for side in (112, 96))
    run = coteach.train(large, tmp_path / "run", **BEST)
    assert run.preprocessing.size == run.record.settings["image_size"] == 112
    assert run.evaluate(large)["accuracy"] == 1
    for name, data, given in (("small", small, {}), ("fixed", large, {"image_size": 32})):
        other = coteach.audit(data, tmp_path / name, **BEST, **given)
        assert other.record.preprocessing.size == 32
