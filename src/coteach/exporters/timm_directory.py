"""One fine-tuned network as a directory that timm loads, and that the Hugging Face Hub takes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch

from coteach.models.backbones import get_model_arguments
from coteach.models.network import Ensemble
from coteach.storage.record import Record


def write_timm_model(directory: Path, ensemble: Ensemble, record: Record) -> None:
    """`ensemble` has one network, with no hidden layer."""
    (network,) = ensemble.networks
    trunk: Any = network.trunk
    classifier: Any = network.classifier
    size, edge = record.preprocessing.size, record.preprocessing.short_edge
    model, class_count = trunk.body, len(record.classes)
    model.reset_classifier(class_count)
    layers = model.get_classifier()
    weight = classifier.weight * (torch.arange(classifier.in_features) < ensemble.k_star)
    with torch.no_grad():
        for layer in layers if isinstance(layers, tuple) else [layers]:  # DeiT averages two.
            layer.weight.copy_(weight.view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.copy_(0 if classifier.bias is None else classifier.bias)
    published = model.pretrained_cfg
    config = {
        "architecture": published["architecture"],
        "num_classes": class_count,
        "num_features": classifier.in_features,
        "label_names": record.classes,
        "model_args": get_model_arguments(record.architecture, size),
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "interpolation": "bicubic",
            "crop_pct": size / (edge or size),
            "crop_mode": "center" if edge else "squash",
            "mean": (trunk.mean / 255).tolist(),
            "std": (trunk.std / 255).tolist(),
            "num_classes": class_count,
        }
        | {key: published.get(key) for key in ("first_conv", "classifier", "license")},
    }
    (directory / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    weights = {name: value.contiguous() for name, value in model.state_dict().items()}
    (directory / "model.safetensors").write_bytes(safetensors.torch.save(weights))


def compute_probabilities(
    directory: Path, pixels: np.ndarray, activation: torch.nn.Module
) -> np.ndarray:
    with torch.random.fork_rng([]):
        model: Any = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        images = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
        return np.asarray(activation(model(images)).numpy())
