"""A run spends its budget on a first pass, and then on pixels or on a large backbone."""

import itertools
import math
import re
import shutil

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import have_same_weights, write_class_directories
from support.backbones import format_config, load_shallow_weights, save_shallow_backbone
from support.exports import assert_outputs_agree
from support.hub_server import serve_hub

import coteach
from coteach.config.budget import BUDGETS, Budget, estimate_cost
from coteach.config.settings import DINOV2_SMALL, QUALITIES, SIGLIP2_BASE
from coteach.features.modules import Resizing
from coteach.pipeline.planning import deadline, readouts


@pytest.fixture(scope="module")
def blind(tiny, tmp_path_factory):
    """A backbone that sees no colour."""
    weights = load_shallow_weights(tiny, 2)
    kernels = weights["patch_embed.proj.weight"]
    weights["patch_embed.proj.weight"] = 10 * (kernels - kernels.mean((2, 3), keepdim=True))
    return save_shallow_backbone(tmp_path_factory.mktemp("blind"), weights, 2)


@pytest.fixture(autouse=True)
def default_quality(blind, tiny, monkeypatch):
    monkeypatch.setitem(QUALITIES, "default", (blind, 32))
    monkeypatch.setitem(BUDGETS, "default", Budget(tiny["backbone"], 16, 3500))


def test_the_large_backbones_share_falls_with_the_data_and_the_total_cost_never_does():
    full, first = (estimate_cost(DINOV2_SMALL, size) for size in (196, 140))
    large, counts = estimate_cost(SIGLIP2_BASE, 196), np.array([2, 200, 1000, 2000, 5000, 10**6])
    budget = Budget(SIGLIP2_BASE, 140, 3750)
    shares = np.array([budget.compute_share(count, full, first, large) for count in counts])
    assert shares[:3].tolist() == [1, 1, 1] and 1 > shares[3] > shares[4] == shares[5] > 0.1
    assert (np.diff(counts * (first + shares * large)) > 0).all()
    assert first + shares[-1] * large == pytest.approx(full)
    assert budget._replace(min_image_count=math.inf).compute_share(10**6, full, full, large) == 1


def test_a_small_set_gets_the_large_backbone_on_every_image(
    photos, clean_photos, tiny, tmp_path, caplog, empty_feature_cache
):
    caplog.set_level("INFO", "coteach")
    run = coteach.train(photos, tmp_path / "run", epochs=6)
    assert f"at 16 pixels; {tiny['backbone']} on every image." in run.summary()
    assert run.preprocessing.size == 32 and run.evaluate(clean_photos)["accuracy"] >= 0.95
    # No image goes through a backbone twice.
    assert re.findall(r"Computing features for (\d+)", caplog.text)[:2] == ["120", "120"]
    assert len(list(empty_feature_cache.glob("plans/*"))) == 1
    assert_outputs_agree(run, run.module(), clean_photos, tmp_path / "model.onnx")
    assert b"then_branch" not in onnx.load(tmp_path / "model.onnx").SerializeToString()

    stored = coteach.Settings(**run.record.settings)
    again = coteach.train(photos, tmp_path / "again", settings=stored)
    assert have_same_weights(run.directory, again.directory)


def test_a_run_goes_on_after_a_failed_download_and_takes_the_large_backbone_next_time(
    few_photos, blind, tiny, tmp_path, monkeypatch, caplog
):
    name = "hf-hub:example/shallow"
    monkeypatch.setitem(BUDGETS, "default", Budget(name, 16, 3500))
    with serve_hub(tmp_path, monkeypatch) as hub:
        weights = safetensors.torch.save(load_shallow_weights(tiny))
        hub.files["example/shallow/config.json"] = format_config().encode()
        hub.files["example/shallow/model.safetensors"] = weights
        named = coteach.audit(few_photos, tmp_path / "named", backbone=blind)
        assert (named.record.cascade, hub.requests) == (None, [])

        hub.faults["GET"] = itertools.repeat(503)
        alone = coteach.audit(few_photos, tmp_path / "alone")
        assert (alone.record.cascade, alone.record.first_pass_size) == (None, 32)
        assert f"Going on without {name}: cannot" in caplog.text

        hub.faults["GET"] = iter(())
        assert coteach.audit(few_photos, tmp_path / "run").record.cascade == name
    with pytest.raises(coteach.CoteachError, match="absent.safetensors does not exist"):
        coteach.audit(few_photos, tmp_path / "absent", cascade="absent.safetensors")


def test_the_blocks_that_a_sample_does_not_need_pay_for_more_pixels(
    few_photos, tmp_path, monkeypatch, empty_feature_cache
):
    monkeypatch.setattr(readouts, "select_blocks", lambda *_: [1])
    record = coteach.audit(few_photos, tmp_path / "run").record
    assert (record.readouts, record.first_pass_size) == (("1:mean",), 32)
    fixed = coteach.audit(few_photos, tmp_path / "fixed", first_pass_size=16).record
    assert (fixed.readouts, fixed.first_pass_size) == (("1:mean",), 16)


@pytest.mark.parametrize("given", [{"readouts": "output"}, {"noise": "symmetric:0.2"}])
def test_given_readouts_and_injected_noise_get_no_cascade(given, few_photos, tmp_path):
    record = coteach.train(few_photos, tmp_path / "run", epochs=1, **given).record
    assert (record.cascade, record.first_pass_size, record.readouts) == (None, 32, ("output",))


def test_the_input_is_shrunk_as_pillow_shrinks_it():
    pixels = np.random.default_rng(0).integers(60, 200, (49, 49, 3), np.uint8)
    expected = np.array(Image.fromarray(pixels).resize((35, 35), Image.Resampling.BICUBIC))
    actual = Resizing(49, 35)(torch.from_numpy(pixels)[None])[0].numpy()
    assert np.abs(actual - expected).max() <= 1


@pytest.fixture
def slow_machine(monkeypatch, empty_feature_cache):
    """An image takes 100 seconds, or 1,000 in the large backbone, so real time is negligible."""
    monkeypatch.setattr(deadline, "_measure_unit", lambda: 0)
    monkeypatch.setattr(
        deadline.Deadline, "_time_image", lambda _, backbone: 100 if backbone.size == 16 else 1000
    )


def test_a_time_limit_that_cannot_be_met_is_refused_before_the_first_pass(
    photos, slow_machine, tmp_path, empty_feature_cache
):
    with pytest.raises(coteach.CoteachError, match=r"120 images need at least 120\d\d seconds"):
        coteach.train(photos, tmp_path / "run", time_limit=5000)
    assert not list(empty_feature_cache.glob("features/*/*"))


def test_a_time_limit_is_refused_although_the_first_images_are_cached(data, slow_machine, tmp_path):
    coteach.audit(data, tmp_path / "first")
    write_class_directories(tmp_path / "splits/test", 10, 0, first_seed=500)
    data.rename(tmp_path / "splits/train")
    with pytest.raises(coteach.CoteachError, match=r"need at least 30\d\d seconds"):
        coteach.audit(tmp_path / "splits", tmp_path / "second", time_limit=1000)


def test_a_time_limit_buys_a_share_that_a_repeated_run_keeps(
    photos, slow_machine, tmp_path, monkeypatch, empty_feature_cache
):
    monkeypatch.setattr("coteach.pipeline.planning.planner.SHARE_PER_ERROR", 1e9)
    run = coteach.audit(photos, tmp_path / "run", time_limit=60_000)
    example_share = 15 / 120  # They take part of the budget.
    assert run.record.cascade_share == pytest.approx(0.5 - example_share, abs=0.09)

    # Another machine, which is far too slow for this limit.
    monkeypatch.setattr(deadline, "_measure_unit", lambda: 10**6)
    shutil.rmtree(empty_feature_cache / "plans")
    repeated = coteach.audit(photos, tmp_path / "repeated", config=run.directory / "run.json")
    assert repeated.record.cascade_share == run.record.cascade_share
    assert repeated.labels == run.labels


def test_a_generous_time_limit_is_not_spent(few_photos, tmp_path):
    assert coteach.audit(few_photos, tmp_path / "run", time_limit=10**6).record.cascade_share == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time_limit": 60, "finetune": True}, "is for the method auto on frozen features"),
        ({"time_limit": 60, "method": "ce"}, "is for the method auto on frozen features"),
        ({"cascade": "resnet50", "noise": "symmetric:0.2"}, "cannot be combined"),
        ({"time_limit": 60, "cascade_share": 1}, "cannot be combined"),
        ({"cascade_share": 1.5}, "must be a number from"),
    ],
)
def test_contradictory_settings_are_refused(given, message):
    with pytest.raises(coteach.CoteachError, match=message):
        coteach.Settings(**given)
