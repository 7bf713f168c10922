"""Backbones by name: any timm model, one on the Hugging Face Hub, a local weights file, or one of
the paper's."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from coteach.config.readouts import OUTPUT
from coteach.config.settings import DINOV2_SMALL, SIGLIP2_BASE
from coteach.errors import (
    CoteachError,
    WeightsError,
    build_unknown_name_error,
    format_parameter,
    summarise_error,
)
from coteach.models import paper_networks
from coteach.models.image_tower import get_or_download_tower
from coteach.models.lean_vit import optimise_vit
from coteach.models.readouts import ReadoutBackbone
from coteach.models.trunk import Backbone

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@dataclass(frozen=True)
class PaperBackbone:
    build: Callable[[], tuple[nn.Module, int]]  # the network and the width of its output
    size: int
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    ends_in_dropout: bool = False


PAPER_BACKBONES = {
    "paper-vgg19": PaperBackbone(paper_networks.build_vgg19, 64, ends_in_dropout=True),
    "paper-resnet18": PaperBackbone(
        paper_networks.build_cifar_resnet18, 32, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
    ),
}
HUB_PREFIXES = ("hf-hub:", "hf_hub:")
OPEN_CLIP_REPOSITORIES = {SIGLIP2_BASE: "timm/ViT-B-16-SigLIP2"}


def get_default_image_size(name: str) -> int:
    """The backbone's own image size, up to 224 pixels."""
    if name in PAPER_BACKBONES:
        return PAPER_BACKBONES[name].size
    if name.startswith(HUB_PREFIXES):
        return int(min(_fetch_hub_config(name).get("input_size", [224])[-1], 224))
    config: Any = timm.get_pretrained_cfg(get_architecture(name))
    return int(min(config.input_size[-1], 224))


def get_architecture(name: str) -> str:
    return name if name in PAPER_BACKBONES else _resolve_architecture(name)[0]


def load_backbone(name: str, size: int | None, pretrained: bool = True) -> Backbone:
    size = size or get_default_image_size(name)
    if paper_backbone := PAPER_BACKBONES.get(name):
        body, width = paper_backbone.build()
        backbone = Backbone(body, size, width, paper_backbone.mean, paper_backbone.std)
        backbone.ends_in_dropout = paper_backbone.ends_in_dropout
        return _measure_width(backbone, name)
    architecture, options = _resolve_architecture(name)
    options |= {"img_size": size} if _takes_image_size(architecture, size) else {}
    try:
        if pretrained and name.removeprefix("timm/") in OPEN_CLIP_REPOSITORIES:
            path = get_or_download_tower(OPEN_CLIP_REPOSITORIES[architecture], architecture)
            options["pretrained_cfg_overlay"] = {"file": str(path)}
        model = timm.create_model(architecture, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # The hub's client and the weight loaders share no base class.
        raise WeightsError(
            f"cannot load the weights of {name} ({summarise_error(error)}); connect to the network "
            f"once, or pass {format_parameter('backbone')} a weights file for the architecture"
        ) from error
    config: Any = model.pretrained_cfg
    return _measure_width(Backbone(model, size, 0, config["mean"], config["std"]), name)


def load_inference_backbone(
    name: str, size: int | None, pretrained: bool, readouts: Sequence[str] | None = (OUTPUT,)
) -> Backbone:
    """A backbone for inference only. `readouts` of None gives all that it has."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # Untrained weights must be the same each time.
        backbone = load_backbone(name, size, pretrained)
    if optimise_vit(backbone.body) and tuple(readouts or ()) != (OUTPUT,):
        backbone = ReadoutBackbone(backbone, readouts)
    return backbone.eval()


def _takes_image_size(architecture: str, size: int) -> bool:
    """timm's DINOv2 assumes 518 pixels, and convolutional nets take no size. A signature cannot
    tell, because some models pass `img_size` on through `**kwargs`."""
    try:
        with torch.device("meta"):
            timm.create_model(architecture, img_size=size)
    except (TypeError, AssertionError, ValueError, RuntimeError) as error:
        if isinstance(error, TypeError) and "img_size" in str(error):
            return False
        raise CoteachError(f"{architecture} cannot take images of {size} pixels") from error
    return True


@functools.cache
def _fetch_hub_config(name: str) -> dict[str, Any]:
    try:
        config, architecture, _ = timm.models.load_model_config_from_hf(name.partition(":")[2])
    except (KeyError, json.JSONDecodeError) as error:
        raise CoteachError(f"the config.json of {name} is not that of a timm model") from error
    except Exception as error:  # The hub's client has no base class for its errors.
        raise WeightsError(
            f"cannot download the config.json of {name} ({summarise_error(error)})"
        ) from error
    if not timm.is_model(architecture):
        raise build_unknown_name_error("architecture", architecture, timm.list_models())
    return dict(config)


def _measure_width(backbone: Backbone, name: str) -> Backbone:
    try:
        with torch.no_grad():
            blank = torch.zeros(1, backbone.size, backbone.size, 3, dtype=torch.uint8)
            backbone.width = backbone.eval()(blank).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise CoteachError(f"{name} cannot take images of {backbone.size} pixels") from error
    return backbone


def _resolve_architecture(name: str) -> tuple[str, dict[str, Any]]:
    """The timm name, and the options that load a local file if `name` is one."""
    if name.startswith(HUB_PREFIXES):
        _fetch_hub_config(name)
        return name, {}
    path = Path(name)
    if not path.is_file():
        name = name.removeprefix("timm/")
        if not _is_timm_model(name):
            if path.suffix in {".safetensors", ".pt", ".pth", ".bin"}:
                raise CoteachError(f"the weights file {path} does not exist")
            raise build_unknown_name_error(
                "backbone", name, [*PAPER_BACKBONES, *timm.list_pretrained()]
            )
        return name, {}
    overlay: dict[str, Any] = {"file": name, "custom_load": False}
    architecture = path.stem if _is_timm_model(path.stem) else DINOV2_SMALL
    if (config_file := path.with_name("config.json")).is_file():
        try:
            config = json.loads(config_file.read_bytes())
            architecture = config["architecture"]
            published = config.get("pretrained_cfg", {})
            overlay |= {key: published[key] for key in ("mean", "std") if key in published}
        except (ValueError, KeyError, TypeError) as error:
            raise CoteachError(f"{config_file} is not the config.json of a timm model") from error
        if not _is_timm_model(architecture):
            raise build_unknown_name_error("architecture", architecture, timm.list_models())
    return architecture, {"pretrained_cfg_overlay": overlay}


def _is_timm_model(name: str) -> bool:
    try:
        return timm.is_model(name) and timm.get_pretrained_cfg(name) is not None
    except RuntimeError:  # a known architecture with an unknown tag
        return False
