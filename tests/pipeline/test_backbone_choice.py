"""`--quality best` chooses between backbones, and downloads no more of them than it uses."""

import http.server
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import have_same_weights, make_blobs

import coteach
from coteach.auditing.selection import select_candidate
from coteach.config import settings
from coteach.models import backbones
from coteach.pipeline.selection import SAMPLE_SIZE

BEST = {"quality": "best", "precision": "float32"}


@pytest.mark.parametrize("seed", range(2))
def test_the_better_candidate_wins_under_noise(seed):
    signal, labels, _ = make_blobs(SAMPLE_SIZE, wrong=0.4, width=64, seed=seed, spread=0.5)
    useless, noise = np.random.default_rng(seed).normal(size=(2, SAMPLE_SIZE, 64))
    rows = np.arange(SAMPLE_SIZE)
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


class RangeHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = self.server.content[start : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.sent_bytes += self.wfile.write(body[: self.server.max_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """`best` is a colour-blind backbone, or `test_vit` from a checkpoint on a local server."""
    weights = safetensors.torch.load_file(tiny["backbone"])
    blind = tmp_path / "test_vit.safetensors"
    kernels = weights["patch_embed.proj.weight"]
    embedding = {"patch_embed.proj.weight": 10 * (kernels - kernels.mean((2, 3), keepdim=True))}
    safetensors.torch.save_file(weights | embedding, blind)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler)
    towers = {f"visual.trunk.{key}": value for key, value in weights.items()}
    server.content = safetensors.torch.save(towers | {"text.embedding": torch.zeros(10**6)})
    server.sent_bytes, server.max_bytes = 0, None
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *parts: "/".join([url, *parts]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("COTEACH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setitem(settings.QUALITIES, "best", (str(blind), 32))
    monkeypatch.setitem(settings.ALTERNATIVE_BACKBONES, "best", ("test_vit",))
    monkeypatch.setitem(backbones.OPEN_CLIP_REPOSITORIES, "test_vit", "owner/model")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_run_goes_on_after_a_failed_download_and_then_takes_the_better_backbone(
    hub, photos, clean_photos, tmp_path, caplog
):
    hub.max_bytes = 100_000
    alone = coteach.train(photos, tmp_path / "alone", **BEST)
    assert alone.record.architecture.endswith(".safetensors")
    assert "alone: cannot load the weights of test_vit" in caplog.text

    hub.sent_bytes, hub.max_bytes = 0, None
    run = coteach.train(photos, tmp_path / "run", **BEST)
    assert "Backbone: test_vit, at 32 pixels." in run.summary()
    assert run.evaluate(clean_photos)["accuracy"] >= 0.95
    fixed = coteach.train(photos, tmp_path / "fixed", corrections={"red/0-1.png": "blue"}, **BEST)
    assert (fixed.record.architecture, fixed.record.metrics.features_computed) == ("test_vit", 0)
    assert hub.sent_bytes == len(hub.content) - 4 * 10**6  # once, and without the text tower

    stored = coteach.Settings(**run.record.settings | {"history": False})
    again = coteach.train(photos, tmp_path / "again", settings=stored)
    assert have_same_weights(run.directory, again.directory)


def test_a_named_backbone_is_used_and_nothing_else_is_downloaded(hub, photos, tmp_path):
    blind = settings.QUALITIES["best"][0]
    run = coteach.train(photos, tmp_path / "run", backbone=blind, **BEST)
    assert (run.record.architecture, hub.sent_bytes) == (blind, 0)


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
