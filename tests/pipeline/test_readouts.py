"""The run chooses its features from the given labels."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import make_blobs

import coteach
from coteach.auditing.selection import select_blocks
from coteach.models.backbones import load_inference_backbone
from coteach.pipeline.planning.sample import TEST_SIZE


@pytest.mark.parametrize("seed", range(3))
def test_selection_finds_the_signal_under_noise_and_ignores_chance(seed):
    signal, labels, _ = make_blobs(TEST_SIZE, wrong=0.4, width=64, seed=seed, spread=0.5)
    useless = list(np.random.default_rng(seed).normal(size=(4, TEST_SIZE, 64)))
    rows = np.arange(TEST_SIZE)
    assert set(select_blocks([*useless[:2], signal, useless[2]], labels, rows)) - {0} == {2}
    assert select_blocks([signal, *useless], labels, rows) == [0]
    assert select_blocks(useless, labels, rows) == [0]


def test_selection_does_not_reward_recognising_a_group():
    random, groups = np.random.default_rng(0), np.arange(400) // 4
    identity = random.normal(size=(100, 64))[groups] + 0.3 * random.normal(size=(400, 64))
    blocks, labels = [random.normal(size=(400, 64)), identity], random.integers(3, size=100)[groups]
    assert 1 in select_blocks(blocks, labels, np.arange(400))
    assert select_blocks(blocks, labels, groups) == [0]


def test_readouts_are_the_pooled_tokens_that_timm_gives():
    backbone = load_inference_backbone(
        "test_vit", 112, False, ["output", "3:mean", "3:centre", "4:max"]
    )
    plain = load_inference_backbone("test_vit", 112, False)
    pixels = torch.randint(256, (2, 112, 112, 3), generator=torch.Generator().manual_seed(0))
    images = ((pixels - plain.mean) / plain.std).permute(0, 3, 1, 2)
    with torch.inference_mode():
        maps = plain.body.forward_intermediates(
            images, [2, 3], stop_early=True, intermediates_only=True
        )
        third, fourth = (torch.layer_norm(m.permute(0, 2, 3, 1), [m.shape[1]]) for m in maps)
        expected = [
            plain(pixels),
            third.mean((1, 2)),
            third[:, 2:5, 2:5].mean((1, 2)),
            fourth.amax((1, 2)),
        ]
        torch.testing.assert_close(backbone(pixels), torch.cat(expected, 1))


def write_targets(root, seeds):
    """The class is the colour at the centre, among patches of the same colours."""
    for seed in seeds:
        patches = np.random.default_rng(seed).integers(3, size=(7, 7))
        patches[2:5, 2:5] = seed % 3
        patches[np.random.default_rng([seed, 1]).random((7, 7)) < 0.3] = (seed // 3) % 3
        (root / str(seed % 3)).mkdir(parents=True, exist_ok=True)
        pixels = (200 * np.eye(3, dtype=np.uint8)[patches]).repeat(16, 0).repeat(16, 1)
        Image.fromarray(pixels).save(root / f"{seed % 3}/{seed}.png")


def test_a_run_chooses_exports_and_keeps_its_readouts(tmp_path, tiny):
    write_targets(tmp_path / "data/train", range(150))
    write_targets(tmp_path / "data/test", range(150, 240))
    settings = tiny | {"image_size": 112, "precision": "float32", "epochs": 10}
    run = coteach.train(tmp_path / "data", tmp_path / "run", **settings)
    plain = coteach.train(tmp_path / "data", tmp_path / "plain", readouts="output", **settings)
    accuracy = run.record.metrics.test_accuracy
    assert accuracy > plain.record.metrics.test_accuracy + 0.1
    assert ":centre" in (run.directory / "report.html").read_text()
    assert run.evaluate(tmp_path / "data")["accuracy"] == accuracy

    predictions = run.predict(tmp_path / "data/test/0")
    pixels = torch.from_numpy(np.stack([Image.open(p.image) for p in predictions]))
    assert run.module()(pixels).amax(1).tolist() == pytest.approx(
        [p.confidence for p in predictions], abs=2e-3
    )

    fixes = {f"train/0/{seed}.png": "drop" if seed % 2 else "1" for seed in range(0, 60, 3)}
    again = coteach.train(tmp_path / "data", tmp_path / "again", corrections=fixes, **settings)
    assert (again.record.readouts, again.record.metrics.features_computed) == (
        run.record.readouts,
        0,
    )


def test_the_backbone_stops_at_the_last_block_used(photos, tiny, tmp_path):
    run = coteach.train(
        photos, tmp_path / "run", readouts="3:max, 1:mean", precision="float32", epochs=1, **tiny
    )
    graph = onnx.load(run.export(tmp_path / "m.onnx")).graph
    softmax_count = sum(node.op_type == "Softmax" for node in graph.node)
    assert softmax_count == 3 + 1  # one for each block's attention, and one for the heads
    with pytest.raises(coteach.CoteachError, match="unknown readout '2:mean'"):
        coteach.train(photos, tmp_path / "other", readouts="2:mean", **tiny)
