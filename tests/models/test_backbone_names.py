"""timm models from the Hugging Face Hub, and models that take their size through keywords."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants
from support.backbones import load_shallow_weights, save_shallow_backbone

import coteach
from coteach.models.backbones import get_architecture, load_backbone


def test_a_hub_model_has_its_own_weights_size_and_normalisation(hub):
    model = timm.create_model("test_vit", depth=2, img_size=64)
    config = {"input_size": [3, 64, 64], "mean": [0.1, 0.2, 0.3], "classifier": "head"}
    hub.files["example/vit/config.json"] = json.dumps(
        {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": config}
    ).encode()
    hub.files["example/vit/model.safetensors"] = safetensors.torch.save(model.state_dict())
    backbone = load_backbone("hf-hub:example/vit", None)
    hub.requests.clear()
    assert backbone.size == 64 and len(backbone.body.blocks) == 2
    assert torch.equal(backbone.body.pos_embed, model.pos_embed)
    assert torch.allclose(backbone.mean, 255 * torch.tensor(config["mean"]))
    assert load_backbone("hf-hub:example/vit", 32).body.pos_embed.shape[1] == 5
    assert get_architecture("hf-hub:example/vit") == "hf-hub:example/vit" and hub.requests == []


def test_a_timm_name_has_the_weights_that_timm_itself_loads(hub, tiny, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    hub.files["timm/test_vit.r160_in1k/model.safetensors"] = Path(tiny["backbone"]).read_bytes()
    expected = timm.create_model("test_vit", True, num_classes=0, img_size=32).state_dict()
    hub.requests.clear()
    actual = load_backbone("test_vit", 32).body.state_dict()
    assert safetensors.torch.save(actual) == safetensors.torch.save(expected) and hub.requests == []


def test_invalid_hub_names_are_explained(hub, clean_photos, tmp_path):
    hub.files["example/bert/config.json"] = b'{"model_type": "bert"}'
    for name, message in (("bert", "not that of a timm model"), ("absent", "cannot download")):
        with pytest.raises(coteach.CoteachError, match=message):
            coteach.audit(clean_photos, tmp_path / "run", backbone=f"hf-hub:example/{name}")


def test_a_model_that_takes_its_size_through_keywords():
    assert load_backbone("levit_128s", 96, pretrained=False).width == 384


def test_a_local_file_must_have_every_weight_of_its_architecture(tiny, tmp_path):
    name = save_shallow_backbone(tmp_path, load_shallow_weights(tiny, 2), 2)
    assert len(load_backbone(name, 32).body.blocks) == 2
    (tmp_path / "config.json").write_text('{"architecture": "test_vit"}')
    with pytest.raises(coteach.CoteachError, match="does not fit test_vit: it lacks 'blocks.2."):
        load_backbone(name, 32)
