"""Builds a backbone from its name: a timm model, a Hugging Face Hub repository, a local weights
file, or one of the paper's networks."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.models._hub import load_model_config_from_path
from timm.models.vision_transformer import VisionTransformer
from torch.nn.modules.module import register_module_module_registration_hook

from coteach.config.readouts import OUTPUT
from coteach.config.settings import DINOV2_SMALL
from coteach.errors import (
    CoteachError,
    WeightsError,
    build_unknown_name_error,
    format_names,
    summarise_error,
)
from coteach.models.lean_vit import optimise_vit
from coteach.models.paper_networks import PAPER_BACKBONES
from coteach.models.paper_networks import PaperBackbone as PaperBackbone
from coteach.models.readouts import ReadoutBackbone
from coteach.models.trunk import Backbone
from coteach.models.weights import (
    HUB_PREFIXES,
    PINS,
    check_timm_name,
    is_timm_model,
    read_hub_config,
    resolve_weights,
)

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class _Architecture(NamedTuple):
    name: str  # for `timm.create_model`
    overlay: dict[str, Any]  # of its pretrained configuration
    model_args: dict[str, Any]  # from the config.json beside a local file


def get_default_image_size(name: str) -> int:
    """Return the backbone's native image size, limited to 224 pixels."""
    if name in PAPER_BACKBONES:
        return PAPER_BACKBONES[name].size
    if name.startswith(HUB_PREFIXES):
        published = load_model_config_from_path(read_hub_config(name)[0].parent)[0]
        return int(min(published.get("input_size", [224])[-1], 224))
    config: Any = timm.get_pretrained_cfg(_resolve_architecture(name).name)
    return int(min(config.input_size[-1], 224))


def get_architecture(name: str) -> str:
    """Return the name that rebuilds the backbone without its weights."""
    if name in PAPER_BACKBONES:
        return name
    architecture = _resolve_architecture(name)
    return name if name.startswith(HUB_PREFIXES) or architecture.model_args else architecture.name


def get_model_arguments(name: str, size: int) -> dict[str, Any]:
    """Return the arguments with which timm builds the backbone `name` for `size` pixels."""
    architecture, _, model_args = _resolve_architecture(name)
    if name.startswith(HUB_PREFIXES):
        model_args = read_hub_config(name)[1].get("model_args", {})
    return model_args | ({"img_size": size} if _takes_image_size(architecture, size) else {})


def load_backbone(name: str, size: int | None, pretrained: bool = True) -> Backbone:
    """Build the backbone for images of `size` pixels. timm reads local files only."""
    size = size or get_default_image_size(name)
    if paper_backbone := PAPER_BACKBONES.get(name):
        body, width = paper_backbone.build()
        backbone = Backbone(body, size, width, paper_backbone.mean, paper_backbone.std)
        backbone.ends_in_dropout = paper_backbone.ends_in_dropout
        return _measure_width(backbone, name)
    weights_path = resolve_weights(name) if pretrained else None
    architecture, overlay, model_args = _resolve_architecture(name)
    if weights_path:  # An empty `source` makes timm read `file`, and send no request.
        is_custom = weights_path.suffix == ".npz"
        overlay |= {"file": str(weights_path), "source": "", "custom_load": is_custom}
    options: dict[str, Any] = {"img_size": size} if _takes_image_size(architecture, size) else {}
    if pretrained and name in PINS and name.startswith("vit_"):
        options["weight_init"] = "skip"  # A pinned file replaces every parameter.
    try:
        with _record_missing_keys() as missing_keys:
            options = model_args | options | {"num_classes": 0, "pretrained_cfg_overlay": overlay}
            model = timm.create_model(architecture, pretrained, **options)
    except Exception as error:  # The weight loaders share no base class.
        raise WeightsError(
            f"cannot load the weights of {name}: {summarise_error(error)}"
        ) from error
    # timm tolerates missing weights, which would stay random.
    if Path(name).is_file() and (missing := missing_keys & dict(model.named_parameters()).keys()):
        raise WeightsError(
            f"{name} does not fit {architecture}: it lacks {format_names(sorted(missing), 3)}; "
            "name the file after its timm architecture, or put that model's config.json beside it"
        )
    config: Any = model.pretrained_cfg
    return _measure_width(Backbone(model, size, 0, config["mean"], config["std"]), name)


def load_inference_backbone(
    name: str, size: int | None, pretrained: bool, readouts: Sequence[str] | None = (OUTPUT,)
) -> Backbone:
    """Load a backbone that is optimised for inference. `readouts=None` selects all readouts."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # Untrained weights must be reproducible.
        backbone = load_backbone(name, size, pretrained)
    if optimise_vit(backbone.body) and tuple(readouts or ()) != (OUTPUT,):
        backbone = ReadoutBackbone(backbone, readouts)
    return backbone.eval()


def _takes_image_size(architecture: str, size: int) -> bool:
    """Return whether the constructor accepts `img_size`. Its signature does not show that,
    because some models forward `**kwargs`."""
    try:
        with torch.device("meta"):
            timm.create_model(architecture, img_size=size)
    except (TypeError, AssertionError, ValueError, RuntimeError) as error:
        if isinstance(error, TypeError) and "img_size" in str(error):
            return False
        raise CoteachError(f"{architecture} cannot take images of {size} pixels") from error
    return True


@contextlib.contextmanager
def _record_missing_keys() -> Iterator[set[str]]:
    """Yield the keys that state dicts lack when they are loaded into modules built in the block."""
    keys: set[str] = set()
    with contextlib.ExitStack() as handles:

        def watch_parent(parent: torch.nn.Module, *_: object) -> None:
            handles.enter_context(
                parent.register_load_state_dict_post_hook(lambda _, r: keys.update(r.missing_keys))
            )

        handles.enter_context(register_module_module_registration_hook(watch_parent))
        yield keys


def _measure_width(backbone: Backbone, name: str) -> Backbone:
    try:
        with torch.no_grad():
            blank = torch.zeros(1, backbone.size, backbone.size, 3, dtype=torch.uint8)
            body: Any = backbone.eval().body
            if type(body) is VisionTransformer and body.global_pool:  # Its blocks take any size.
                body.patch_embed(blank.permute(0, 3, 1, 2).float())
                backbone.width = body.num_features
            else:
                backbone.width = backbone(blank).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise CoteachError(f"{name} cannot take images of {backbone.size} pixels") from error
    return backbone


def _resolve_architecture(name: str) -> _Architecture:
    if name.startswith(HUB_PREFIXES):
        config_path, config = read_hub_config(name)
        if not timm.is_model(architecture := str(config["architecture"])):
            raise build_unknown_name_error("architecture", architecture, timm.list_models())
        return _Architecture(f"local-dir:{config_path.parent}", {}, {})
    if not (path := Path(name)).is_file():
        check_timm_name(name := name.removeprefix("timm/"))
        return _Architecture(name, {}, {})
    overlay: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    architecture = path.stem if is_timm_model(path.stem) else DINOV2_SMALL
    if (config_file := path.with_name("config.json")).is_file():
        try:
            config = json.loads(config_file.read_bytes())
            architecture, model_args = config["architecture"], dict(config.get("model_args", {}))
            published = config.get("pretrained_cfg", {})
            overlay |= {key: published[key] for key in ("mean", "std") if key in published}
        except (ValueError, KeyError, TypeError) as error:
            raise CoteachError(f"{config_file} is not the config.json of a timm model") from error
        if not is_timm_model(architecture):
            raise build_unknown_name_error("architecture", architecture, timm.list_models())
    return _Architecture(architecture, overlay, model_args)
