"""Copies of the backbone's upper blocks, trained on the images."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import make_blobs, read_rows
from support.exports import assert_outputs_agree
from support.training import MICRO_CNN

import coteach
from coteach.auditing.selection import measure_gain
from coteach.config import settings
from coteach.config.budget import BUDGETS
from coteach.config.runtime import Runtime
from coteach.config.settings import Settings
from coteach.data.sources import Source
from coteach.features import cache
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone
from coteach.models.adaptation import AdaptedFeatures
from coteach.models.backbones import load_inference_backbone
from coteach.pipeline import convert
from coteach.training import adaptation

TRAINING_COUNT, IMAGE_SIZE = 500, 64


def write_images(root, seeds, wrong_every=0):
    """The class is which of two quadrants is red, which pooling over all patches obscures."""
    for seed in seeds:
        colours, label = np.random.default_rng(seed).integers(256, size=(4, 4, 3)), seed % 2
        colours[:2, :2, 0], colours[2:, 2:, 0] = 255 * label, 255 * (1 - label)
        label ^= bool(wrong_every and seed % wrong_every == 0)
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = colours.astype(np.uint8).repeat(16, 0).repeat(16, 1)
        Image.fromarray(pixels).save(root / f"{label}/{seed}.png")


@pytest.fixture(scope="module", autouse=True)
def backbone(tiny, tmp_path_factory):
    """Untrained weights need stronger positions and a higher learning rate than published ones."""
    weights = safetensors.torch.load_file(tiny["backbone"])
    weights["pos_embed"] *= 8
    path = tmp_path_factory.mktemp("positions") / "test_vit.safetensors"
    safetensors.torch.save_file(weights, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(settings.QUALITIES, "best", (str(path), IMAGE_SIZE))
        patch.delitem(BUDGETS, "best")
        patch.setattr(adaptation, "DEFAULTS", adaptation.DEFAULTS._replace(epochs=9))
        patch.setattr(adaptation, "BLOCK_RATE", 0.5)
        yield str(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("adaptation") / "data"
    write_images(root / "train", range(TRAINING_COUNT), wrong_every=11)
    write_images(root / "test", range(TRAINING_COUNT, TRAINING_COUNT + 200))
    return root


@pytest.fixture(scope="module")
def run(data, backbone):
    return coteach.train(data, data.with_name("run"), quality="best", epochs=4)


def count_wrong_flags(run):
    rows = [row for row in run.labels if row.split == "train"]
    return sum(row.suspect != (int(row.image.split("/")[-1][:-4]) % 11 == 0) for row in rows)


def test_a_run_adapts_where_that_helps_the_model_and_the_audit(run, data, tmp_path):
    assert run.record.is_adapted and "were adapted" in run.summary()
    plain = coteach.train(data, tmp_path / "plain", quality="best", adapt=False, epochs=4)
    assert not plain.record.is_adapted
    assert run.record.metrics.test_accuracy > 0.98 > 0.95 > plain.record.metrics.test_accuracy
    assert 2 * count_wrong_flags(run) < count_wrong_flags(plain)
    assert run.evaluate(data)["accuracy"] == run.record.metrics.test_accuracy


def test_predict_the_export_and_the_module_agree(run, data, tmp_path):
    assert_outputs_agree(run, run.module(), data / "test/0", tmp_path / "model.onnx")


def test_a_retrain_after_review_keeps_the_adapter(run, data, tmp_path, caplog):
    corrections = {f"train/1/{seed}.png": "0" for seed in range(0, 220, 22)}
    with caplog.at_level("INFO", "coteach"):
        again = coteach.train(
            data, tmp_path / "again", corrections=corrections, quality="best", epochs=1
        )
    assert again.record.is_adapted and again.record.audit.reviewed == len(corrections)
    assert again.record.metrics.features_computed == 0 and "upper blocks" not in caplog.text
    assert run.record.settings["adapt"] is True


def test_fine_tuning_is_audited_through_the_adapter(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "prepare_template", lambda _: None)  # Spares a conversion.
    tuned = coteach.train(
        data, tmp_path / "tuned", quality="best", finetune=True, epochs=1, balanced_subset=64
    )
    assert tuned.record.is_adapted and tuned.suspects == run.suspects
    assert tuned.module()(torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, 3)).shape == (1, 2)


def test_a_batch_is_judged_through_the_reference_runs_adapter(run, tmp_path, empty_feature_cache):
    write_images(tmp_path / "batch", range(5000, 5060), wrong_every=20)
    batch = coteach.audit(tmp_path / "batch", tmp_path / "audit", reference_run=run)
    ranked = read_rows(batch.directory / "labels.csv")
    assert {row["image"] for row in ranked[:3]} == {f"1/{seed}.png" for seed in (5000, 5020, 5040)}


def test_memorised_labels_do_not_reach_their_own_features(backbone, monkeypatch):
    """Nothing predicts these labels, and every group shares its tokens and its label."""
    monkeypatch.setattr(adaptation, "DEFAULTS", adaptation.DEFAULTS._replace(epochs=10))
    module, random = (
        load_inference_backbone(backbone, IMAGE_SIZE, True, None),
        np.random.default_rng(0),
    )
    groups = np.arange(240) // 3
    tokens = random.normal(size=(80, module.token_width)).astype(np.float16)[groups]
    labels, features = random.integers(2, size=80)[groups], make_blobs(240, width=64)[0]
    auditor = coteach.LabelAuditor().fit(features, labels, groups)
    weights, held_out = adaptation.adapt_blocks(
        module, tokens, labels, auditor, Runtime("cpu", "float32")
    )
    module.width = module.token_width
    both = AdaptedFeatures(module, weights)(torch.from_numpy(tokens).float()).detach().numpy()
    assert measure_gain(features, held_out, labels, groups) < 2
    assert measure_gain(features, both, labels, groups) > 8


def test_a_trial_rejects_blocks_that_learn_nothing(
    data, tmp_path, monkeypatch, empty_feature_cache
):
    monkeypatch.setattr(adaptation, "DEFAULTS", adaptation.DEFAULTS._replace(epochs=1))
    monkeypatch.setattr(adaptation, "BLOCK_RATE", 0)
    assert not coteach.audit(data, tmp_path / "run", quality="best").record.is_adapted


def test_the_cache_keeps_only_the_newest_tokens(empty_feature_cache, monkeypatch):
    shards, keys = cache.FeatureShards("key", 492, "tokens"), [bytes([n]) * 16 for n in range(5)]
    for age, key in enumerate(keys):
        before = set(empty_feature_cache.glob("tokens/*/*"))
        shards.add_shard([key], np.zeros((1, 492)))  # 1,000 bytes
        (path,) = set(empty_feature_cache.glob("tokens/*/*")) - before
        os.utime(path, (100 - age, 100 - age))
    monkeypatch.setattr(cache, "MAX_TOKEN_BYTES", 1500)
    cache.trim_token_cache()
    assert sorted(key for found, _ in shards.find_features(set(keys)) for key in found) == keys[:3]


def test_tokens_are_bounded_when_no_adaptation_follows(
    data, backbone, empty_feature_cache, monkeypatch
):
    monkeypatch.setattr(cache, "MAX_TOKEN_BYTES", 0)
    sources = [Source(str(path)) for path in data.glob("test/0/*.png")]
    extract_features(sources, load_frozen_backbone(backbone, IMAGE_SIZE), keep_tokens=True)
    (directory,) = empty_feature_cache.glob("tokens/*")
    assert not list(directory.iterdir())


@pytest.mark.parametrize("size", [64, 80])
def test_tokens_are_those_of_timm_averaged_in_squares(size):
    module = load_inference_backbone("test_vit", size, False, ["tokens"])
    pixels = torch.randint(256, (2, size, size, 3), generator=torch.Generator().manual_seed(0))
    images = ((pixels - module.mean) / module.std).permute(0, 3, 1, 2)
    with torch.inference_mode():
        (grid,) = module.body.forward_intermediates(
            images, [3], stop_early=True, intermediates_only=True
        )
        tokens = module(pixels).view(2, -1, 64)
    assert tokens[0].numel() == module.width
    torch.testing.assert_close(tokens[:, 1], grid[..., :2, :2].mean((2, 3)))
    last = (size // 16 - 1) // 2 * 2
    torch.testing.assert_close(tokens[:, -1], grid[..., last:, last:].mean((2, 3)))


def test_every_readout_runs_with_bfloat16_weights():
    module, pixels = load_inference_backbone("test_vit", 32, False, None), torch.rand(2, 32, 32, 3)
    expected = module(255 * pixels)
    module.cast_body(torch.bfloat16)
    assert (module(255 * pixels) - expected).norm() < 0.05 * expected.norm()


def test_adaptation_is_refused_where_it_cannot_apply(photos, tiny, tmp_path):
    for given in ({"backbone": "resnet18"}, {"quality": "default"}, {"noise": "symmetric:0.2"}):
        assert Settings(quality="best").may_adapt
        assert not Settings(**{"quality": "best"} | given).may_adapt
    with pytest.raises(coteach.CoteachError, match="cannot be combined"):
        Settings(adapt=True, noise="symmetric:0.2")
    convolutional = MICRO_CNN | {"pretrained": False}
    with pytest.raises(coteach.CoteachError, match="needs a vision transformer"):
        coteach.audit(photos, tmp_path / "a", adapt=True, **convolutional)
    write_images(tmp_path / "few", range(20))
    with pytest.raises(coteach.CoteachError, match="needs more training images"):
        coteach.audit(tmp_path / "few", tmp_path / "b", adapt=True, **tiny)
