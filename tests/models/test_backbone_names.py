"""timm models from the Hugging Face Hub, and models that take their size through keywords."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

import coteach
from coteach.models.backbones import load_backbone


@pytest.fixture
def add_repository(tmp_path, monkeypatch):
    """Into an offline copy of the Hub's cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def write_repository(name, config):
        root = tmp_path / f"models--example--{name}"
        (snapshot := root / "snapshots" / ("0" * 40)).mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(snapshot.name)
        (snapshot / "config.json").write_text(json.dumps(config))
        return snapshot

    return write_repository


def test_a_hub_model_has_its_own_weights_size_and_normalisation(add_repository):
    model = timm.create_model("test_vit", depth=2, img_size=64)
    config = {"input_size": [3, 64, 64], "mean": [0.1, 0.2, 0.3], "classifier": "head"}
    snapshot = add_repository(
        "vit",
        {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": config},
    )
    safetensors.torch.save_file(model.state_dict(), snapshot / "model.safetensors")
    backbone = load_backbone("hf-hub:example/vit", None)
    assert backbone.size == 64 and len(backbone.body.blocks) == 2
    assert torch.equal(backbone.body.pos_embed, model.pos_embed)
    assert torch.allclose(backbone.mean, 255 * torch.tensor(config["mean"]))
    assert load_backbone("hf-hub:example/vit", 32).body.pos_embed.shape[1] == 5


def test_invalid_hub_names_are_explained(add_repository, clean_photos, tmp_path):
    add_repository("bert", {"model_type": "bert"})
    for name, message in (("bert", "not that of a timm model"), ("absent", "cannot download")):
        with pytest.raises(coteach.CoteachError, match=message):
            coteach.audit(clean_photos, tmp_path / "run", backbone=f"hf-hub:example/{name}")


def test_a_model_that_takes_its_size_through_keywords():
    assert load_backbone("levit_128s", 96, pretrained=False).width == 384
