"""Shallow transformers, since the time of a conversion is proportional to the depth."""

import json

import safetensors.torch


def format_config(depth=1):
    config = {"architecture": "test_vit", "model_args": {"depth": depth}, "pretrained_cfg": {}}
    return json.dumps(config)


def load_shallow_weights(tiny, depth=1):
    excluded = ("head.", *(f"blocks.{index}." for index in range(depth, 6)))
    weights = safetensors.torch.load_file(tiny["backbone"])
    return {name: value for name, value in weights.items() if not name.startswith(excluded)}


def save_shallow_backbone(directory, weights, depth=1):
    """Returns the backbone's name."""
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(format_config(depth))
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    return str(directory / "model.safetensors")
